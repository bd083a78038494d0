package fs

import (
	"errors"
	"fmt"
	"path"
	"strings"
)

// These limits keep a small tar from using a lot of time or memory. They are far above what real layers need.
const (
	maxDepth              = 512
	maxImpliedDirectories = 1 << 18
)

// resolver returns a resolver that sees the same files as Apply.
func (x *extraction) resolver() *resolver {
	return &resolver{root: x.tree.root, child: x.visible, lookups: &x.linkLookups}
}

// resolveDirectory returns the components of a directory's resolved path, and whether the path went through a symlink.
func (x *extraction) resolveDirectory(dirPath string) (names []string, throughLink bool, err error) {
	r := x.resolver()
	names, err = r.resolve(dirPath)
	switch {
	case err == nil || !x.lenient || errors.Is(err, errTooManyLookups):
		return names, r.links > 0, err
	case errors.Is(err, errDependsOnHost):
		if names, ok := resolveInContainer(x.tree.root, dirPath, x.visible); ok {
			return names, true, nil
		}
	}
	return components(insideRoot(dirPath)), true, nil
}

// openDirectory returns this tree's own directory at a resolved path. It creates any directories that the tar
// implies but does not list.
func (x *extraction) openDirectory(names []string) (*node, error) {
	if len(names) > maxDepth && !x.lenient {
		return nil, fmt.Errorf("its depth of %d directories exceeds the limit of %d", len(names), maxDepth)
	}
	dir := x.tree.root
	for depth, name := range names {
		switch n := x.visible(dir, name); {
		case n != nil && n.dir != nil:
			dir = x.copyUp(dir, name, n)
		case n != nil && !x.lenient: // as root, a directory can take the place of a lower layer's file
			return nil, fmt.Errorf("%q is not a directory", name)
		default:
			if err := checkName(name); err != nil {
				return nil, err
			}
			x.implied++
			if x.implied > maxImpliedDirectories {
				return nil, fmt.Errorf("the directories that the tar implies but does not list exceed the limit of %d",
					maxImpliedDirectories)
			}
			dir = x.makeDirectory(dir, name)
			dir.chmod(dir.mode)
			if err := x.inherit(dir, names[:depth+1]); err != nil && !x.lenient {
				return nil, fmt.Errorf("its parent %q is missing from the tar, and in a layer below, %w", name, err)
			}
		}
		dir.dir.changedBy = x.layer
	}
	return dir, nil
}

// inherit gives an implied directory the attributes of the same path in the nearest lower layer that has the
// path. Apply does this when it cannot see the lower layers through an overlay.
func (x *extraction) inherit(dir *node, names []string) error {
	if !x.upperOnly {
		return nil
	}
	dirPath := "/" + strings.Join(names, "/")
	for tree := x.tree.parent; tree != nil; tree = tree.parent {
		r := resolver{root: tree.root, child: ownChild, lookups: &x.linkLookups}
		resolved, err := r.resolve(dirPath)
		switch lower := r.at(resolved); {
		case err != nil:
			return err
		case lower == nil:
			continue
		case lower == tree.root:
			return errors.New("it is a symlink to the root")
		case lower.dir != nil:
			fromDefaultACL := dir.xattrs
			dir.attributes = lower.attributes
			dir.removeXattrs(isTrusted)
			for _, xattr := range fromDefaultACL {
				if _, ok := dir.xattr(xattr.Name); !ok {
					dir.setXattr(xattr)
				}
			}
			dir.chmod(dir.mode)
		}
		return nil
	}
	return nil
}

// linkTarget returns the node that a hard link shares. Through an overlay, a
// lower layer's file is copied up first.
func (x *extraction) linkTarget(linkName string) (*node, error) {
	parentPath, base := path.Split(linkName)
	names, _, err := x.resolveDirectory(parentPath)
	if err != nil {
		return nil, err
	}
	if base != "" && base != "." {
		names = append(names, base)
	}
	n := x.resolver().at(names)
	// As root, a link to a whiteout is another whiteout.
	if n == nil || n.dir != nil || n.isWhiteout() && !x.lenient {
		return nil, fmt.Errorf("its link target %.200q is missing or a directory", linkName)
	}
	parent, err := x.openDirectory(names[:len(names)-1])
	if err != nil {
		return nil, err
	}
	return x.copyUp(parent, names[len(names)-1], n), nil
}
