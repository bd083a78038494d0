// Package overlays finds the directories in the mounts that the overlayfs snapshotter hands out.
// It is not for the kernel's list of mounts, in which paths are escaped.
package overlays

import (
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
)

// Upper returns where an active snapshot's own files go, or "".
func Upper(m mount.Mount) string {
	if m.Type == "bind" { // a base layer
		return m.Source
	}
	return option(m, "upperdir=")
}

// Lowers returns the directories under an overlay, top first. A bind mount has none.
func Lowers(m mount.Mount) []string {
	if dirs := option(m, "lowerdir="); dirs != "" {
		return strings.Split(dirs, ":")
	}
	return nil
}

func option(m mount.Mount, prefix string) string {
	for _, candidate := range m.Options {
		if value, ok := strings.CutPrefix(candidate, prefix); ok {
			return value
		}
	}
	return ""
}
