package fs

import (
	"fmt"
	"time"

	"github.com/lazylayer/lazylayer/index"
	"golang.org/x/sys/unix"
)

// Tree is an immutable directory tree whose files are read on demand.
type Tree struct {
	root    *node
	parent  *Tree
	layer   *Layer    // of a tree that Stack made
	nodes   []*node   // by ID, from 1
	disk    *diskTree // of an extracted layer
	created int64     // stands for the time of extraction
}

// Stack returns the overlayfs directory that containerd, run by this process,
// would extract the layer to on top of parent, which is nil for a base layer.
// The result differs between root and a user namespace, as extraction does.
func Stack(parent *Tree, layer *Layer) (*Tree, error) {
	host, err := currentHost()
	if err != nil {
		return nil, err
	}
	tree := newTree(parent)
	tree.layer = layer
	// As root, containerd writes into the upper directory behind overlayfs's back.
	if err := extract(tree, layer, host, parent != nil && !host.rootless); err != nil {
		return nil, err
	}
	tree.finish(host.opaqueXattr())
	if err := tree.diskError(); err != nil {
		return nil, fmt.Errorf("layer %s: %w", layer.name, err)
	}
	return tree, nil
}

// Merge returns the root filesystem that results from the layers, lowest
// first. It holds no whiteouts and needs no overlayfs.
func Merge(layers []*Layer) (*Tree, error) {
	tree := newTree(nil)
	for _, layer := range layers {
		if err := extract(tree, layer, host{}, false); err != nil {
			return nil, err
		}
	}
	tree.finish("")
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

// finish numbers the nodes, counts their links and settles what each directory
// merges with.
func (t *Tree) finish(opaqueXattr string) {
	var visit func(n *node)
	visit = func(n *node) {
		n.links++
		if n.id == 0 {
			t.nodes = append(t.nodes, n)
			n.id = uint64(len(t.nodes))
		}
		if n.dir == nil {
			return
		}
		n.links++ // its "."
		for name, c := range n.dir.children {
			if c.node.isWhiteout() && lookup(n.dir.lower, name) == nil {
				continue // it hides nothing, and overlayfs might list it as a broken device
			}
			if sub := c.node.dir; sub != nil {
				n.links++ // its ".."
				sub.name = name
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
