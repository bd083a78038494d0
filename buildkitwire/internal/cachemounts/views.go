package cachemounts

// This file lists the files that a step can see.

import (
	"context"
	"fmt"
	"slices"

	ctdmount "github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/executor"
	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// viewOf lists a step's root and its bind mounts. mounts must have the root first, and parents before their children.
func (m *Manager) viewOf(ctx context.Context, mounts []executor.Mount) (view inputs.View, _ error) {
	for _, stepMount := range mounts {
		tree, top, err := m.treeOf(ctx, stepMount)
		if err != nil {
			return view, fmt.Errorf("listing the files at %.200q: %w", stepMount.Dest, err)
		}
		view.Mount(stepMount.Dest, tree, stepMount.Selector, top)
	}
	return view, nil
}

// treeOf returns the files of one mount, and the name of its topmost snapshot. It returns nil if they come from no layer.
func (m *Manager) treeOf(ctx context.Context, stepMount executor.Mount) (_ *inputs.File, top string, err error) {
	if !hasLayers(stepMount) {
		return nil, "", nil
	}
	ref, _ := compat.RefOf(stepMount)
	names := m.Layers.Ancestry(ctx, compat.FinalSnapshotOf(ref))
	if hasOwnSnapshot(stepMount) {
		names = names[:len(names)-1] // the step's own snapshot is still empty
	}
	if len(names) == 0 {
		return nil, "", nil
	}
	top = names[len(names)-1]
	if tree, ok := m.trees.Get(top); ok {
		return tree, top, nil
	}
	mounts, release, err := m.layersOf(ctx, stepMount)
	if err != nil {
		return nil, "", err
	}
	defer release() //nolint:errcheck // nothing has been mounted
	tree, err := m.readLayers(ctx, mounts, names)
	return tree, top, err
}

// hasLayers is true for a step's root and its bind mounts.
func hasLayers(stepMount executor.Mount) bool {
	ref, _ := compat.RefOf(stepMount)
	return ref != nil && !isCacheMount(stepMount)
}

// hasOwnSnapshot is true for a root or a bind mount that the step can write to.
func hasOwnSnapshot(stepMount executor.Mount) bool {
	ref, _ := compat.RefOf(stepMount)
	_, isMutable := ref.(cache.MutableRef)
	return isMutable && !isCacheMount(stepMount)
}

// layersOf returns the directories behind a root or a bind mount. They can be read until release is called.
func (m *Manager) layersOf(ctx context.Context, stepMount executor.Mount) (_ []ctdmount.Mount, release func() error, err error) {
	ref, sessions := compat.RefOf(stepMount)
	var mountable bksnapshot.Mountable
	if hasOwnSnapshot(stepMount) { // ref.Mount would hide the layers behind a bind mount
		mountable, err = m.Snapshots.Mounts(lazyworker.ForListing(ctx), ref.ID())
	} else {
		mountable, err = ref.Mount(ctx, true, sessions)
	}
	if err != nil {
		return nil, nil, err
	}
	return mountable.Mount()
}

// readLayers merges the layers of a mount. names has their snapshots, lowest first.
func (m *Manager) readLayers(ctx context.Context, mounts []ctdmount.Mount, names []string) (tree *inputs.File, err error) {
	dirs := snapshot.LowerDirs(mounts[0])
	slices.Reverse(dirs)
	if dirs == nil {
		dirs = []string{mounts[0].Source}
	}
	if len(dirs) == 1 && len(names) > 1 { // the native snapshotter copies all layers into one directory
		return inputs.Directory{Path: dirs[0], IsHashed: true}.On(ctx, nil)
	} else if len(dirs) != len(names) {
		return nil, fmt.Errorf("it has %d directories for %d layers", len(dirs), len(names))
	}
	done := 0
	for i, name := range names {
		if known, ok := m.trees.Get(name); ok {
			tree, done = known, i+1
		}
	}
	if m.Lazy != nil {
		count, list, release := m.Lazy.LazyInputs(mounts, names)
		defer release()
		if count > done {
			if tree, err = list(ctx); err != nil {
				return nil, err
			}
			m.trees.Add(names[count-1], tree)
			done = count
		}
	}
	opaque := []string{lazyworker.OverlayXattrPrefix() + "opaque", "user.fuseoverlayfs.opaque"}
	for i := done; i < len(names); i++ {
		// A pulled layer is recognized by its diff ID, and is often large.
		dir := inputs.Directory{
			Path: dirs[i], Layer: names[i], OpaqueXattrs: opaque,
			IsHashed: !compat.IsLayerSnapshot(names[i]), HasOnlyCopies: m.Layers.HasOnlyCopies(names[i]),
		}
		if tree, err = dir.On(ctx, tree); err != nil {
			return nil, err
		}
		m.trees.Add(names[i], tree)
	}
	return tree, nil
}

// byDigests returns a function that names snapshots by diff ID and chain ID, where they have one.
func (m *Manager) byDigests(ctx context.Context) inputs.Renamer {
	return func(source inputs.Source) inputs.Source {
		if diffID := m.Layers.DiffID(ctx, source.Layer); diffID != "" {
			source.Layer = byContent + diffID.Encoded()
		}
		var diffIDs []digest.Digest
		for _, name := range m.Layers.Ancestry(ctx, source.Stack) {
			diffIDs = append(diffIDs, m.Layers.DiffID(ctx, name))
		}
		if len(diffIDs) > 0 && !slices.Contains(diffIDs, "") {
			source.Stack = byContent + identity.ChainID(diffIDs).Encoded()
		}
		return source
	}
}

// byContent marks a digest, so that it is not taken for the name of a snapshot. It is part of the format.
const byContent = "="
