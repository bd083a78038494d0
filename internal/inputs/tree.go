// Package inputs remembers which files the steps that wrote a cache mount could see, and finds the files that differ
// in a later step. Tools such as make and cargo trust an output that is newer than its input, so they must not meet
// such a file beside the mount's old times. A file that does not differ should not look newer than it did then.
//
// A file counts as unchanged only if it comes from the same layer or has the same hash. Sizes and times prove nothing.
package inputs

import (
	"crypto/sha256"
	"encoding/binary"
	"path"
	"slices"
	"sort"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// File is an entry of any type in a step's filesystem. Trees share their files, so a finished tree never changes.
type File struct {
	Name string
	// Type holds the S_IFMT bits of stat(2). It is zero for a mount point that no layer has.
	Type uint32
	// Time is the modification time, in whole seconds because a layer's tar keeps no more.
	Time   int64
	Target string // of a symlink
	// Layer names the snapshot that holds a regular file. It is empty if that is not known.
	Layer string

	// content is zero if a regular file has not been hashed. For a directory, it covers the names inside.
	content  uint64
	children []*File // sorted by name
	// isProgram and isOnlyName are known only for a regular file on disk. isOnlyName ignores links in other layers.
	isProgram, isOnlyName bool
	// isMountPoint is set if the parent's layers lack the name, so that the parent's content does not cover it.
	isMountPoint bool
	// mount is set only on the root of a mount. It lacks the Layer.
	mount *Source
}

func hashOf(text []byte) uint64 {
	sum := sha256.Sum256(text)
	return shorten(sum[:])
}

func shorten(sum []byte) uint64 { return binary.LittleEndian.Uint64(sum) | 1 }

// finish sets the content of a symlink, or of a directory whose children are complete.
func (f *File) finish() {
	switch f.Type {
	case unix.S_IFLNK:
		f.content = hashOf([]byte("link " + f.Target))
	case unix.S_IFDIR:
		f.content = hashOfNames(f.children)
	}
}

func hashOfNames(files []*File) uint64 {
	names := []byte("directory ")
	for _, f := range files {
		names = append(append(names, f.Name...), '/')
	}
	return hashOf(names)
}

func (f *File) search(name string) (at int, isThere bool) {
	return sort.Find(len(f.children), func(i int) int { return strings.Compare(name, f.children[i].Name) })
}

// child returns nil if f is nil or has no such child.
func (f *File) child(name string) *File {
	if f == nil {
		return nil
	}
	if at, isThere := f.search(name); isThere {
		return f.children[at]
	}
	return nil
}

// Builder makes a tree from a listing of paths, in which each directory is followed by its sorted contents.
type Builder struct {
	open []*File // the directories that lead to the last file, from the root
}

// Add adds a file. The first path must be "/".
func (b *Builder) Add(absolutePath string, f File) {
	if absolutePath != "/" {
		b.closeBelow(strings.Count(absolutePath, "/"))
		parent := b.open[len(b.open)-1]
		f.Name, parent.children = strings.Clone(path.Base(absolutePath)), append(parent.children, &f)
	}
	b.open = append(b.open, &f)
}

func (b *Builder) closeBelow(depth int) {
	for _, f := range b.open[depth:] {
		f.finish()
	}
	b.open = b.open[:depth]
}

// Tree returns the root. The Builder must not be used afterwards.
func (b *Builder) Tree() *File {
	root := b.open[0]
	b.closeBelow(0)
	return root
}

// resolve follows a path as a container with the given root would. It returns the path without symlinks, and the
// file there, if there is one.
func resolve(root *File, name string) (resolved string, _ *File) {
	const maxLinks = 40
	resolved, trail, links := "/", []*File{root}, 0
	for rest := strings.Split(name, "/"); len(rest) > 0; {
		part := rest[0]
		rest = rest[1:]
		switch f := trail[len(trail)-1].child(part); {
		case part == "" || part == ".":
		case part == "..":
			resolved, trail = path.Dir(resolved), trail[:max(len(trail)-1, 1)]
		case f != nil && f.Type == unix.S_IFLNK && links < maxLinks:
			links, rest = links+1, append(strings.Split(f.Target, "/"), rest...)
			if path.IsAbs(f.Target) {
				resolved, trail = "/", trail[:1]
			}
		default:
			resolved, trail = path.Join(resolved, part), append(trail, f)
		}
	}
	return resolved, trail[len(trail)-1]
}

// View is everything that one step can see. The zero View is empty.
type View struct {
	root   *File
	mounts []place
}

// place says that a view shows one path of a mount's layers at dest. Neither path leads through a symlink.
type place struct{ selected, dest string }

// Locate returns which call of Mount shows the file at a path, counted from 0, and the file's path in that call's tree.
func (v View) Locate(name string) (mount int, inTree string) {
	for i, p := range slices.Backward(v.mounts) {
		rest, isBelow := strings.CutPrefix(name, strings.TrimSuffix(p.dest, "/"))
		if isBelow && (rest == "" || rest[0] == '/') {
			return i, path.Join(p.selected, rest)
		}
	}
	return -1, ""
}

// Mount shows the part of tree that selector names at dest, in place of what was there. top names the tree's topmost
// snapshot. A nil tree only hides what was there.
func (v *View) Mount(dest string, tree *File, selector, top string) {
	var mounted File
	selectedPath, selected := resolve(tree, selector)
	if selected != nil {
		mounted = *selected
	}
	dest, _ = resolve(v.root, dest)
	v.mounts = append(slices.Clip(v.mounts), place{selectedPath, dest})
	mounted.mount = &Source{Stack: top, Place: strconv.FormatUint(hashOf([]byte(dest+"\x00"+selector)), 36)}
	v.root = replaced(v.root, strings.FieldsFunc(dest, func(r rune) bool { return r == '/' }), mounted)
}

// replaced returns a copy of dir, which may be nil, that has f at the given path.
func replaced(dir *File, names []string, f File) *File {
	if len(names) == 0 {
		return &f
	}
	var copied File
	if dir != nil {
		copied = *dir
	}
	covered := dir.child(names[0])
	child := replaced(covered, names[1:], f)
	child.Name, child.isMountPoint = names[0], covered == nil || covered.isMountPoint
	copied.children = slices.Clone(copied.children)
	if at, isThere := copied.search(child.Name); isThere {
		copied.children[at] = child
	} else {
		copied.children = slices.Insert(copied.children, at, child)
	}
	return &copied
}
