package fs

// Merge returns the root filesystem that results from the layers, lowest first. The tree holds no whiteouts and
// needs no overlayfs. Merge is meant for inspecting images: where [Stack] would reject a layer that can be
// extracted, Merge gives the most likely tree.
func Merge(layers []*Layer) (*Tree, error) {
	tree, err := merge(layers, usualHost(false))
	if err == nil {
		return tree, nil
	}
	// Rootless extraction skips devices, so it succeeds on some layers where extraction as root fails.
	if tree, err := merge(layers, usualHost(true)); err == nil {
		return tree, nil
	}
	// As root, containerd does not see the lower layers, so some hard links have a target only there.
	if tree, err := mergeStacked(layers, usualHost(false)); err == nil {
		return tree, nil
	}
	return nil, err
}

// merge extracts all layers into one directory.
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

// mergeStacked extracts each layer into its own directory, and returns what overlayfs would show of them.
func mergeStacked(layers []*Layer, host host) (_ *Tree, err error) {
	var top *Tree
	for _, layer := range layers {
		if top, err = stack(top, layer, host, true); err != nil {
			return nil, err
		}
	}
	tree := newTree(nil)
	copies := map[*node]*node{} // so that hard links still share a node
	var copyDirectory func(to, from *node)
	copyDirectory = func(to, from *node) {
		to.removeXattrs(host.isOverlays)
		for _, name := range mergedNames(from) {
			n := lookup(from, name)
			if copies[n] == nil {
				copies[n] = n.copyInto(to)
			}
			if n.dir != nil {
				copyDirectory(copies[n], n)
			}
			to.dir.children[name] = child{node: copies[n]}
		}
	}
	copyDirectory(tree.root, top.root)
	tree.finish("")
	return tree, nil
}
