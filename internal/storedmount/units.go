package storedmount

// This file leaves files out of a mount. Many tools take a directory as complete once it exists, so their files only
// go together. Such a group is a unit. Any other file is a unit by itself.

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/writable"
)

var (
	// unpackedDirectory matches the start of a path, with a final slash, that lies in an unpacked package or a repository.
	unpackedDirectory = regexp.MustCompile(`(?s)^(?:.*?/)??(?:` + strings.Join([]string{
		`[^/]+@[^/]+`,                         // Go's modules
		`node_modules`,                        // npm, pnpm and yarn
		`[^/]*\.git`,                          // git
		`[^/]+-[0-9a-f]{16}/[^/]+-\d[^/]*`,    // cargo's registry
		`(?:db|checkouts)/[^/]+-[0-9a-f]{16}`, // cargo's git dependencies
		`archive-v\d+/[^/]+`,                  // uv
		`site-packages`,                       // Python's environments
	}, "|") + `)/`)
	// cargoOutput matches what cargo keeps of one compilation, in several directories but under one hash.
	cargoOutput = regexp.MustCompile(
		`(?s)^(.*?/)(?:deps|build|examples|incremental|\.fingerprint)/[^/]*-([0-9a-f]{16}|[0-9a-z]{13})[./]`)
)

// IsCargoTarget reports whether the tree is cargo's directory of outputs.
func (t *Tree) IsCargoTarget() bool {
	dir := t.Root
	if len(dir.Children) == 1 { // a mount with a uid, a gid or a mode
		dir = dir.Children[0].Inode
	}
	_, isThere := slices.BinarySearchFunc(dir.Children, ".rustc_info.json", CompareName)
	return isThere
}

// unitNamer returns a function that gives the same name to all paths in one unit.
func (t *Tree) unitNamer() func(path string) string {
	isCargoTarget := t.IsCargoTarget()
	return func(path string) string {
		path += "/"
		if isCargoTarget {
			if parts := cargoOutput.FindStringSubmatch(path); parts != nil {
				return parts[1] + "\x00" + parts[2]
			}
		}
		return cmp.Or(unpackedDirectory.FindString(path), path)
	}
}

func (t *Tree) removeUnits(names map[string]bool) (removed int) {
	if len(names) == 0 {
		return 0
	}
	unitOf := t.unitNamer()
	return t.remove(func(path string, _ *writable.Inode) bool { return names[unitOf(path)] })
}

// removeUnitsOf removes the files and all else in their units, and returns how many that makes.
func (t *Tree) removeUnitsOf(files map[*writable.Inode]bool) (removed int) {
	if len(files) == 0 {
		return 0
	}
	names, unitOf := map[string]bool{}, t.unitNamer()
	for path, f := range t.Root.All() {
		if files[f] {
			names[unitOf(path)] = true
		}
	}
	return t.removeUnits(names)
}

type unit struct {
	name string
	size int64
	used int64
	// touched orders the units that were used in the same second.
	touched writable.Time
}

// unitsByUse returns the units that have regular files, the least recently used first.
func (t *Tree) unitsByUse() []unit {
	units, unitOf := map[string]unit{}, t.unitNamer()
	for path, f := range t.Root.All() {
		if f.Type() == unix.S_IFREG {
			name := unitOf(path)
			u := units[name]
			touched := slices.MaxFunc([]writable.Time{u.touched, f.Modified, f.Accessed}, writable.Time.Compare)
			units[name] = unit{name, u.size + SizeOf(f), max(u.used, f.Used), touched}
		}
	}
	return slices.SortedFunc(maps.Values(units), func(a, b unit) int {
		return cmp.Or(cmp.Compare(a.used, b.used), a.touched.Compare(b.touched), strings.Compare(a.name, b.name))
	})
}

// expire removes the units that were last used before the given second.
func (t *Tree) expire(before int64) (removed int) {
	isDue := false
	for f := range t.Root.Inodes() {
		isDue = isDue || f.Type() == unix.S_IFREG && f.Used < before
	}
	if !isDue {
		return 0
	}
	names := map[string]bool{}
	for _, u := range t.unitsByUse() {
		if u.used < before {
			names[u.name] = true
		}
	}
	return t.removeUnits(names)
}

// trim removes the least recently used units until the rest fit in maxSize.
func (t *Tree) trim(maxSize int64) (removed int) {
	// Removing one name of a hard-linked file frees nothing, so one round may not be enough.
	for _, size := t.Usage(); size > maxSize; _, size = t.Usage() {
		names := map[string]bool{}
		for _, u := range t.unitsByUse() {
			if size > maxSize && u.size > 0 {
				names[u.name], size = true, size-u.size
			}
		}
		removed += t.removeUnits(names)
	}
	return removed
}
