package caches

import (
	"context"
	"slices"
	"sync"

	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/origin"
)

// importedCache implements builds.Cache.
type importedCache struct {
	parts    []compat.ImportedPart
	location *origin.Location
	blobs    func() map[digest.Digest]bool
}

func newImportedCache(ctx context.Context, records solver.CacheManager, location *origin.Location) importedCache {
	parts := compat.PartsOf(records)
	return importedCache{parts, location, sync.OnceValue(func() map[digest.Digest]bool { return blobsOf(ctx, parts) })}
}

func (c importedCache) Location() *origin.Location { return c.location }

func (c importedCache) IsChunked() bool {
	return slices.ContainsFunc(c.parts, func(part compat.ImportedPart) bool {
		return part.Keys.Exists(compat.RootRecordDigest(chunkedMarker).String())
	})
}

func (c importedCache) Original(ctx context.Context, held ocispec.Descriptor) (builds.Blob, bool) {
	diffID := manifests.DiffID(held)
	for _, part := range c.parts {
		for _, remote := range remotesOf(ctx, part, compat.RootRecordDigest(originalKey(diffID)).String()) {
			if layers := remote.Descriptors; len(layers) == 1 && isStoredAsOriginal(layers[0]) && manifests.DiffID(layers[0]) == diffID && c.blobs()[held.Digest] {
				return builds.Blob{Descriptor: layers[0], Provider: remote.Provider}, true
			}
		}
	}
	return builds.Blob{}, false
}

func blobsOf(ctx context.Context, parts []compat.ImportedPart) map[digest.Digest]bool {
	all := map[digest.Digest]bool{}
	for _, part := range parts {
		_ = part.Keys.Walk(func(key string) error { // only the function could fail it
			for _, remote := range remotesOf(ctx, part, key) {
				for _, desc := range remote.Descriptors {
					all[desc.Digest] = true
				}
			}
			return nil
		})
	}
	return all
}

func remotesOf(ctx context.Context, part compat.ImportedPart, key string) (all []*solver.Remote) {
	_ = part.Keys.WalkResults(key, func(result solver.CacheResult) error { // a cache that fails has none
		remotes, err := part.Results.LoadRemotes(ctx, result, nil, nil)
		all = append(all, remotes...)
		return err
	})
	return all
}
