package fs

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Limits on what a few bytes of a tar can cost. They stand far above real layers.
const (
	maxDepth              = 512
	maxImpliedDirectories = 1 << 18
)

func components(name string) []string {
	return strings.FieldsFunc(name, func(r rune) bool { return r == '/' })
}

// openDirectory returns this tree's own directory for a clean path, and makes
// the directories that the tar only implies.
func (x *extraction) openDirectory(dirPath string) (*node, error) {
	names, err := x.resolve(components(dirPath))
	if err != nil {
		return nil, err
	}
	if len(names) > maxDepth {
		return nil, fmt.Errorf("its depth of %d directories exceeds the limit of %d", len(names), maxDepth)
	}
	dir := x.tree.root
	for depth, name := range names {
		if n := x.visible(dir, name); n != nil {
			dir = x.copyUp(dir, name, n)
		} else {
			if err := checkName(name); err != nil {
				return nil, err
			}
			if x.implied++; x.implied > maxImpliedDirectories {
				return nil, fmt.Errorf("the directories that the tar implies but does not list exceed the limit of %d", maxImpliedDirectories)
			}
			dir = x.makeDirectory(dir, name)
			if err := x.inherit(dir, names[:depth+1]); err != nil {
				return nil, err
			}
		}
		dir.dir.changedBy = x.layer
	}
	return dir, nil
}

// resolve replaces a symlink among a directory's path by its target. It follows
// one link at most: over several, containerd's result can depend on the host.
func (x *extraction) resolve(names []string) ([]string, error) {
	hasFollowed := false
	dir := x.tree.root
	for i := 0; i < len(names); i++ {
		n := x.visible(dir, names[i])
		switch {
		case n == nil:
			return names, nil
		case n.dir != nil:
			dir = n
		case !n.is(unix.S_IFLNK):
			return nil, fmt.Errorf("%q is not a directory", names[i])
		case hasFollowed:
			return nil, errors.New("it lies under more than one symlink")
		default:
			hasFollowed, x.followed[n] = true, true
			target := n.target
			if !path.IsAbs(target) {
				target = path.Join(path.Join(names[:i]...), target)
			} else if slices.Contains(components(target), "..") {
				return nil, errors.New(`it lies under an absolute symlink with ".."`)
			}
			names = append(components(insideRoot(target)), names[i+1:]...)
			dir, i = x.tree.root, -1
		}
	}
	return names, nil
}

// inherit gives an implied directory the attributes of the same path in the
// nearest lower layer that has it, as Apply does when it cannot see that layer.
func (x *extraction) inherit(dir *node, names []string) error {
	if !x.upperOnly {
		return nil
	}
	for tree := x.tree.parent; tree != nil; tree = tree.parent {
		n := tree.root
		for depth, name := range names {
			if n = n.dir.listed()[name].node; n == nil {
				break
			}
			if n.dir == nil {
				if depth == len(names)-1 && !n.is(unix.S_IFLNK) {
					return nil
				}
				return fmt.Errorf("its parent %q is missing from the tar and no directory below", name)
			}
		}
		if n != nil {
			dir.attributes = n.attributes
			dir.removeXattr(x.host.opaqueXattr())
			return nil
		}
	}
	return nil
}

// linkTarget returns the node that a hard link shares. Through an overlay, a
// lower layer's file is copied up first.
func (x *extraction) linkTarget(linkName string) (*node, error) {
	if slices.Contains(components(linkName), "..") || strings.HasSuffix(linkName, "/") || path.Base(linkName) == "." {
		return nil, fmt.Errorf("its link target %.200q is not a plain path", linkName)
	}
	parentPath, name := path.Split(insideRoot(linkName))
	parent, err := x.openDirectory(parentPath)
	if err != nil {
		return nil, err
	}
	n := x.visible(parent, name)
	if n == nil || n.dir != nil || n.isWhiteout() {
		return nil, fmt.Errorf("its link target %.200q is missing or a directory", linkName)
	}
	own := x.copyUp(parent, name, n)
	if x.followed[n] {
		x.followed[own] = true
	}
	return own, nil
}
