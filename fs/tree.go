package fs

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/index"
)

// Tree is an immutable directory tree whose files are read on demand.
type Tree struct {
	root    *node
	parent  *Tree
	layer   *Layer    // holds the tree's own files, if Stack made the tree
	nodes   []*node   // by ID, from 1
	disk    *diskTree // set for an extracted layer
	created int64     // used as the time of extraction
	hasACLs bool
}

// Stack returns the overlayfs directory that containerd would produce if this process extracted layer on top of
// parent. parent is nil for a base layer. As with real extraction, the result differs between root and a user
// namespace.
func Stack(parent *Tree, layer *Layer) (*Tree, error) {
	host, err := currentHost()
	if err != nil {
		return nil, err
	}
	return stack(parent, layer, host, false)
}

// Predict returns the error that [Stack] would return in another process, either one run by root or a rootless
// one with the usual 65,536 subordinate IDs. Even with an error, it returns an approximation of the extracted
// tree for the layers above to build on, or nil if that fails too. Its trees must not be mounted.
func Predict(parent *Tree, layer *Layer, rootless bool) (*Tree, error) {
	tree, refusal := stack(parent, layer, usualHost(rootless), false)
	if refusal != nil {
		tree, _ = stack(parent, layer, usualHost(rootless), true)
	}
	return tree, refusal
}

func stack(parent *Tree, layer *Layer, host host, lenient bool) (*Tree, error) {
	tree := newTree(parent)
	tree.layer = layer
	if err := extract(tree, layer, host, lenient); err != nil {
		return nil, err
	}
	tree.finish(host.opaqueXattr())
	if err := tree.diskError(); err != nil {
		return nil, fmt.Errorf("layer %s: %w", layer.name, err)
	}
	return tree, nil
}

func newTree(parent *Tree) *Tree {
	tree := &Tree{parent: parent, created: time.Now().UnixNano()}
	tree.root = newDirectory(nil, tree.impliedDirectory())
	if parent != nil {
		tree.root.dir.lower = parent.root
	}
	return tree
}

func (t *Tree) impliedDirectory() attributes {
	return attributes{mode: unix.S_IFDIR | 0o755, modTime: t.created, accessTime: t.created}
}

// finish numbers the nodes, counts their links, and finds the lower directory that each directory merges with.
func (t *Tree) finish(opaqueXattr string) {
	var visit func(n *node)
	visit = func(n *node) {
		n.links++
		if n.id == 0 {
			t.nodes = append(t.nodes, n)
			n.id = uint64(len(t.nodes))
			t.hasACLs = t.hasACLs || slices.ContainsFunc(n.xattrs, isACL)
		}
		if n.dir == nil {
			return
		}
		n.links++ // for the directory's "."
		for name, c := range n.dir.children {
			if c.node.isWhiteout() && lookup(n.dir.lower, name) == nil {
				continue // the whiteout hides nothing, and overlayfs might list it as a broken device
			}
			if sub := c.node.dir; sub != nil {
				n.links++ // for the subdirectory's ".."
				if sub.opaque {
					sub.lower = nil
					c.node.setXattr(index.Xattr{Name: opaqueXattr, Value: "y"})
				} else {
					sub.lower = lookupDirectory(n.dir.lower, name)
				}
			}
			visit(c.node)
		}
	}
	visit(t.root)
}
