package fs

import (
	"fmt"
	"slices"
	"time"

	"github.com/lazylayer/lazylayer/index"
	"golang.org/x/sys/unix"
)

// Tree is an immutable directory tree whose files are read on demand.
type Tree struct {
	root    *node
	parent  *Tree
	layers  []*Layer  // that its own files are in, if Stack or Compose made it
	nodes   []*node   // by ID, from 1
	disk    *diskTree // of an extracted layer
	created int64     // stands for the time of extraction
	hasACLs bool

	isComposed bool
}

// Stack returns the overlayfs directory that containerd, run by this process,
// would extract the layer to on top of parent, which is nil for a base layer.
// The result differs between root and a user namespace, as extraction does.
func Stack(parent *Tree, layer *Layer) (*Tree, error) {
	host, err := currentHost()
	if err != nil {
		return nil, err
	}
	return stack(parent, layer, host, false)
}

// Predict returns the error that [Stack] would in another process: one of root's,
// or a rootless one with the usual 65,536 subordinate IDs. Even with an error it
// returns about what extraction leaves, for the layers above, unless that fails too.
// Its trees are not to be mounted.
func Predict(parent *Tree, layer *Layer, rootless bool) (*Tree, error) {
	tree, refusal := stack(parent, layer, usualHost(rootless), false)
	if refusal != nil {
		tree, _ = stack(parent, layer, usualHost(rootless), true)
	}
	return tree, refusal
}

func stack(parent *Tree, layer *Layer, host host, lenient bool) (*Tree, error) {
	tree := newTree(parent)
	tree.layers = []*Layer{layer}
	if err := extract(tree, layer, host, lenient); err != nil {
		return nil, err
	}
	tree.finish(host.opaqueXattr())
	if err := tree.diskError(); err != nil {
		return nil, fmt.Errorf("layer %s: %w", layer.name, err)
	}
	return tree, nil
}

// Merge returns the root filesystem that results from the layers, lowest
// first. It holds no whiteouts and needs no overlayfs. It is for looking at:
// where [Stack] would refuse a layer that can be extracted, it gives the likeliest tree.
func Merge(layers []*Layer) (*Tree, error) {
	tree, err := merge(layers, usualHost(false))
	if err != nil {
		// Rootless extraction skips devices, and so gets through some layers that root's does not.
		if tree, rootlessErr := merge(layers, usualHost(true)); rootlessErr == nil {
			return tree, nil
		}
	}
	return tree, err
}

func merge(layers []*Layer, host host) (*Tree, error) {
	tree := newTree(nil)
	for _, layer := range layers {
		if err := extract(tree, layer, host, true); err != nil {
			return nil, err
		}
	}
	tree.finish("")
	return tree, nil
}

func newTree(parent *Tree) *Tree {
	tree := &Tree{parent: parent, created: time.Now().UnixNano()}
	tree.root = newDirectory(nil, "", tree.impliedDirectory())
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
			t.hasACLs = t.hasACLs || slices.ContainsFunc(n.xattrs, isACL)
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
