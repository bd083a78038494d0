package importer

// A cache has a base image's layers with an index, but BuildKit uses them only below a step that is a hit. This file
// supplies them for the image itself. Package bases keeps them from other builds.

import (
	"context"
	"fmt"
	"slices"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/bases"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// Pull makes an image's records. It uses lowest, which may be nil, for the image's lowest layers.
type Pull func(lowest cache.ImmutableRef) (cache.ImmutableRef, error)

// PullImage calls pull with as many of the image's layers as have an index in a cache that all its users import.
func (m *Importer) PullImage(ctx context.Context, users []*builds.Build, layers []ocispec.Descriptor, pull Pull) (
	cache.ImmutableRef, error,
) {
	loader, copies := m.copiesOfImage(ctx, users, layers)
	if loader == nil {
		return pull(nil)
	}
	lowest, err := loader.load(ctx, copies)
	if err != nil {
		builds.Tell(ctx, fmt.Sprintf("the cache's copy of this image cannot be used: %v", err))
		return pull(nil)
	}
	defer compat.Release(ctx, lowest)
	image, err := pull(lowest)
	if err != nil {
		return nil, err
	}
	chain := lowest.LayerChain()
	defer compat.Release(ctx, chain)
	var claimed []ocispec.Descriptor
	for i, desc := range copies.Descriptors {
		if held := compat.BlobOf(chain[i]); held != layers[i].Digest { // the daemon may have had the image's own record
			claimed = append(claimed, desc)
		}
	}
	if err := bases.Add(image, claimed); err != nil {
		return nil, released(ctx, image, err)
	}
	return image, nil
}

// copiesOfImage returns the longest chain of indexed layers with which the image starts, and the loader of its cache.
func (m *Importer) copiesOfImage(ctx context.Context, users []*builds.Build, layers []ocispec.Descriptor) (
	loader *importingWorker, longest *solver.Remote,
) {
	// A layer that is stored or has its own index gains nothing.
	needed := slices.IndexFunc(layers, func(desc ocispec.Descriptor) bool {
		_, hasIndex := chunked.RefOf(desc)
		return !hasIndex && !m.Blobs.IsStored(ctx, desc.Digest)
	})
	if m.Layers == nil || needed < 0 || len(users) == 0 {
		return nil, nil
	}
	for candidate := range builds.StateOf[*imports](users[0]).loaders.Range {
		if candidate.cache.location == nil {
			continue
		}
		for _, listed := range candidate.cache.chainsBelow(ctx, layers) {
			indexed := *candidate.withIndexedCopies(ctx, listed)
			if plain := slices.IndexFunc(indexed.Descriptors, func(desc ocispec.Descriptor) bool { return !chunked.Is(desc) }); plain >= 0 {
				indexed.Descriptors = indexed.Descriptors[:plain]
			}
			if count := len(indexed.Descriptors); count > needed && allTrust(users, indexed.Descriptors) {
				loader, longest, needed = candidate, &indexed, count
			}
		}
	}
	return loader, longest
}

func allTrust(users []*builds.Build, layers []ocispec.Descriptor) bool {
	return !slices.ContainsFunc(users, func(b *builds.Build) bool {
		return slices.ContainsFunc(layers, func(desc ocispec.Descriptor) bool { return !bases.IsTrusted(b, desc) })
	})
}

// chainsBelow returns the distinct starts that the cache's chains have in common with an image, by diff ID.
func (c importedCache) chainsBelow(ctx context.Context, image []ocispec.Descriptor) (starts []*solver.Remote) {
	seen := map[digest.Digest]bool{chainKey(nil): true}
	for _, remote := range c.chains(ctx) {
		n := 0
		for n < min(len(image), len(remote.Descriptors)) && manifests.DiffID(image[n]) == manifests.DiffID(remote.Descriptors[n]) {
			n++
		}
		if key := chainKey(remote.Descriptors[:n]); !seen[key] {
			seen[key], starts = true, append(starts, &solver.Remote{Descriptors: remote.Descriptors[:n], Provider: remote.Provider})
		}
	}
	return starts
}
