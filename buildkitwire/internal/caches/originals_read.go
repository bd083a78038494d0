package caches

import (
	"context"
	"slices"

	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/origin"
)

// importedCache implements builds.Cache.
type importedCache struct {
	parts    []compat.ImportedPart
	location *origin.Location
}

func (c importedCache) Location() *origin.Location { return c.location }

func (c importedCache) IsChunked() bool {
	return slices.ContainsFunc(c.parts, func(part compat.ImportedPart) bool {
		return part.Keys.Exists(compat.RootRecordDigest(chunkedMarker).String())
	})
}

func (c importedCache) Original(ctx context.Context, diffID digest.Digest) (found builds.Blob, ok bool) {
	for _, part := range c.parts {
		_ = part.Keys.WalkResults(compat.RootRecordDigest(originalKey(diffID)).String(), func(result solver.CacheResult) error {
			remotes, err := part.Results.LoadRemotes(ctx, result, nil, nil)
			for _, remote := range remotes {
				if layers := remote.Descriptors; !ok && len(layers) == 1 && isStoredAsOriginal(layers[0]) && manifests.DiffID(layers[0]) == diffID {
					found, ok = builds.Blob{Descriptor: layers[0], Provider: remote.Provider}, true
				}
			}
			return err
		})
	}
	return found, ok
}

// chunkedResults answer for a zstd:chunked cache as if it were plain zstd. BuildKit takes the blobs of a step
// that was a hit straight from here, for provenance and for other caches.
type chunkedResults struct {
	compat.ImportedResults
	worker *importingWorker
}

func (r chunkedResults) LoadRemotes(ctx context.Context, result solver.CacheResult, wanted *compression.Config, group session.Group) ([]*solver.Remote, error) {
	build := builds.Exporting(ctx)
	if build == nil || wanted != nil && compress.IsChunked(*wanted) {
		return r.ImportedResults.LoadRemotes(ctx, result, wanted, group)
	}
	remotes, err := r.ImportedResults.LoadRemotes(ctx, result, nil, group)
	if err != nil || len(remotes) == 0 {
		return nil, err
	}
	held, _ := r.worker.asHeld(ctx, remotes[0])
	layers, provider := slices.Clone(held.Descriptors), contentutil.NewMultiProvider(held.Provider)
	for i, original := range build.OriginalsOf(ctx, layers, r.worker.manager.Store).Found {
		layers[i] = original.InPlaceOf(layers[i])
		provider.Add(original.Digest, original)
	}
	if wanted != nil {
		if !compat.FitsCompression(layers, *wanted) {
			return nil, nil
		}
		if _, isInline := wanted.Type.(*compress.ByPosition); isInline {
			return []*solver.Remote{held}, nil
		}
	}
	return []*solver.Remote{{Descriptors: layers, Provider: provider}}, nil
}
