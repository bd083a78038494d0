package fs

import (
	"errors"

	"golang.org/x/sys/unix"
)

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..opq" // after the prefix
)

// errUndoesItself rejects tars whose result depends on how Apply tracks unpacked files by path.
var errUndoesItself = errors.New("it removes something that earlier entries of the same layer made or went through")

func (x *extraction) applyWhiteout(dir *node, name string) error {
	own, isOwn := dir.dir.children[name]
	switch {
	case name == opaqueMarker && x.upperOnly:
		dir.dir.opaque = true // overlayfs ignores this on the root directory
		return nil
	case name == opaqueMarker:
		if x.emptied[dir] {
			return nil
		}
		x.emptied[dir] = true
		return x.removeAllNotUnpacked(dir)
	case name == "" || name == "." || name == "..":
		return errors.New("it is not a valid whiteout")
	case isOwn && x.upperOnly, own.unpackedBy == x.layer && !x.lenient:
		return errUndoesItself
	case x.upperOnly:
		x.addWhiteout(dir, name)
	case lookup(dir, name) != nil:
		return x.remove(dir, name)
	}
	return nil
}

func (x *extraction) removeAllNotUnpacked(dir *node) error {
	for _, name := range mergedNames(dir) {
		var err error
		if c := dir.dir.children[name]; c.unpackedBy != x.layer && !x.globalHeaders[place{dir, name}] {
			err = x.remove(dir, name)
		} else if c.node != nil && c.node.dir != nil {
			err = x.removeAllNotUnpacked(c.node)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// remove deletes a visible name, with everything under it.
func (x *extraction) remove(dir *node, name string) error {
	if n := x.visible(dir, name); n.dir != nil && n.dir.changedBy == x.layer {
		if !x.lenient {
			return errUndoesItself
		}
		x.opened = map[string]*node{}
	}
	delete(dir.dir.children, name)
	dir.modTime = x.tree.created
	if !x.upperOnly && lookup(dir, name) != nil {
		x.addWhiteout(dir, name)
	}
	return nil
}

func (x *extraction) addWhiteout(dir *node, name string) {
	now := x.tree.created
	dir.dir.children[name] = child{node: &node{attributes: attributes{mode: unix.S_IFCHR, modTime: now, accessTime: now}}}
	dir.modTime = now
}
