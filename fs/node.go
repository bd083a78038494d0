package fs

import (
	"maps"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/index"
)

// node is an inode. It does not change once its tree is finished.
type node struct {
	attributes
	id      uint64 // zero if the node is hidden from the kernel
	links   uint32
	device  uint32
	target  string     // of a symlink
	content content    // of a regular file
	dir     *directory // of a directory
}

type attributes struct {
	mode, uid, gid      uint32
	modTime, accessTime int64
	xattrs              []index.Xattr
}

type directory struct {
	parent   *node
	depth    int // the root has 0
	children map[string]child
	// list fills children on first use. It is set only for a directory on disk.
	list func()
	// lower is the next directory down that overlayfs merges into this one.
	lower  *node
	opaque bool
	// changedBy is the last layer that added anything in this directory or below it.
	changedBy *Layer

	sortOnce    sync.Once
	sortedNames []string
}

type child struct {
	node *node
	// unpackedBy is the layer that has an entry for this name. It is nil for a
	// directory that was only implied, and for a copy of a lower node.
	unpackedBy *Layer
}

func (n *node) is(fileType uint32) bool { return n.mode&unix.S_IFMT == fileType }

func (n *node) isWhiteout() bool { return n.is(unix.S_IFCHR) && n.device == 0 }

func newDirectory(parent *node, attrs attributes) *node {
	dir := &directory{parent: parent, children: map[string]child{}}
	if parent != nil {
		dir.depth = parent.dir.depth + 1
	}
	return &node{attributes: attrs, dir: dir}
}

// copyAs returns a copy of n to put in parent. The copy of a directory is empty.
func (n *node) copyInto(parent *node) *node {
	if n.dir != nil {
		return newDirectory(parent, n.attributes)
	}
	return &node{attributes: n.attributes, device: n.device, target: n.target, content: n.content}
}

// listed returns children, reading them from disk first if needed. Use it for a directory that may belong to a
// lower tree.
func (d *directory) listed() map[string]child {
	if d.list != nil {
		d.list()
	}
	return d.children
}

// ownChild finds a name in one layer's directory, ignoring lower layers. It returns a whiteout as a device node.
func ownChild(dir *node, name string) *node { return dir.dir.listed()[name].node }

// lookup finds a name as overlayfs would, in dir and the lower directories merged into it. dir may be nil.
func lookup(dir *node, name string) *node {
	for ; dir != nil; dir = dir.dir.lower {
		if c, ok := dir.dir.listed()[name]; ok {
			if c.node.isWhiteout() {
				return nil
			}
			return c.node
		}
	}
	return nil
}

// lookupDirectory is like lookup, but returns nil for anything but a directory, because only directories are merged.
func lookupDirectory(dir *node, name string) *node {
	if n := lookup(dir, name); n != nil && n.dir != nil {
		return n
	}
	return nil
}

// mergedNames lists what overlayfs would show in dir.
func mergedNames(dir *node) []string {
	var names []string
	for d := dir; d != nil; d = d.dir.lower {
		names = slices.AppendSeq(names, maps.Keys(d.dir.listed()))
	}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return lookup(dir, name) == nil })
}

// names returns the sorted names that the kernel sees in a directory. The tree must be finished.
func (d *directory) names() []string {
	d.sortOnce.Do(func() {
		isHidden := func(name string) bool { return d.served(name) == nil }
		d.sortedNames = slices.DeleteFunc(slices.Sorted(maps.Keys(d.children)), isHidden)
	})
	return d.sortedNames
}

// served returns the child that the kernel sees under a name, or nil.
func (d *directory) served(name string) *node {
	if n := d.children[name].node; n != nil && n.id != 0 {
		return n
	}
	return nil
}
