package importer

import (
	"context"
	"errors"
	"slices"

	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/contentutil"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/internal/compat"
)

// Results is the storage behind the daemon's own cache keys.
type Results struct {
	solver.CacheResultStorage
}

// LoadRemotes skips a step whose blobs are unavailable. After an error, BuildKit would drop all later steps from the
// export too.
func (r Results) LoadRemotes(ctx context.Context, result solver.CacheResult, wanted *compression.Config,
	group session.Group,
) ([]*solver.Remote, error) {
	remotes, err := r.CacheResultStorage.LoadRemotes(ctx, result, wanted, group)
	if errors.As(err, new(notFound)) {
		return nil, nil
	}
	return remotes, err
}

// importedResults reports zstd:chunked layers as if their cache were plain zstd. For a step that was a hit, BuildKit
// takes the blobs for provenance and for other caches directly from here.
type importedResults struct {
	compat.ImportedResults
	worker *importingWorker
}

func (r importedResults) LoadRemotes(ctx context.Context, result solver.CacheResult, wanted *compression.Config,
	group session.Group,
) ([]*solver.Remote, error) {
	remotes, err := r.withOriginals(ctx, result, wanted, group)
	if build := builds.Exporting(ctx); build != nil && wanted == nil { // only provenance names no compression
		remotes = build.AsInImages(remotes)
	}
	return remotes, err
}

// indexedRemotes is like the cache's own LoadRemotes, for the chain that a hit would use.
func (r importedResults) indexedRemotes(ctx context.Context, result solver.CacheResult, wanted *compression.Config,
	group session.Group,
) ([]*solver.Remote, error) {
	remotes, err := r.ImportedResults.LoadRemotes(ctx, result, nil, group)
	if err != nil || len(remotes) == 0 {
		return nil, err
	}
	switch indexed := r.worker.withIndexedCopies(ctx, remotes[0]); {
	case indexed == remotes[0]:
		return r.ImportedResults.LoadRemotes(ctx, result, wanted, group)
	case wanted != nil && !compat.FitsCompression(indexed.Descriptors, *wanted):
		return nil, nil
	default:
		return []*solver.Remote{indexed}, nil
	}
}

func (r importedResults) withOriginals(ctx context.Context, result solver.CacheResult, wanted *compression.Config,
	group session.Group,
) ([]*solver.Remote, error) {
	build := builds.Exporting(ctx)
	isInline := wanted != nil && compress.IsByPosition(*wanted)
	if build == nil || wanted != nil && compress.IsChunked(*wanted) && !isInline {
		return r.indexedRemotes(ctx, result, wanted, group)
	}
	remotes, err := r.indexedRemotes(ctx, result, nil, group)
	if err != nil || len(remotes) == 0 {
		return nil, err
	}
	if !slices.ContainsFunc(remotes[0].Descriptors, build.MayBeConverted) {
		return r.ImportedResults.LoadRemotes(ctx, result, wanted, group)
	}
	if wanted != nil {
		if upgraded, ok := wanted.Type.(*compress.GzipWithCopies); ok {
			upgraded.Offer(remotes[0])
		}
	}
	held, _ := r.worker.asHeld(ctx, remotes[0])
	if isInline {
		return []*solver.Remote{held}, nil
	}
	layers, provider := slices.Clone(held.Descriptors), contentutil.NewMultiProvider(held.Provider)
	for i, original := range build.OriginalsOf(ctx, layers, r.worker.importer.Store).Found {
		layers[i] = original.InPlaceOf(layers[i])
		provider.Add(original.Digest, original)
	}
	if wanted != nil && !compat.FitsCompression(layers, *wanted) {
		return nil, nil
	}
	return []*solver.Remote{{Descriptors: layers, Provider: provider}}, nil
}
