package snapshot

import (
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
)

// These functions parse the mounts that the snapshotter returns. Do not use them on the kernel's mount table, in
// which paths are escaped.

// UpperDir returns where an active snapshot's own files go, or "".
func UpperDir(m mount.Mount) string {
	if m.Type == "bind" { // a base layer
		return m.Source
	}
	return mountOption(m, "upperdir=")
}

// LowerDirs returns the directories under an overlay, top first. A bind mount has none.
func LowerDirs(m mount.Mount) []string {
	if dirs := mountOption(m, "lowerdir="); dirs != "" {
		return strings.Split(dirs, ":")
	}
	return nil
}

// DirsOf returns the directories of a mount's read-only layers, lowest first.
func DirsOf(m mount.Mount) []string {
	dirs := LowerDirs(m)
	if dirs == nil {
		return []string{m.Source}
	}
	slices.Reverse(dirs)
	return dirs
}

func mountOption(m mount.Mount, prefix string) string {
	for _, candidate := range m.Options {
		if value, ok := strings.CutPrefix(candidate, prefix); ok {
			return value
		}
	}
	return ""
}
