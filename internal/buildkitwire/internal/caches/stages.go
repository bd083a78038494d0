package caches

import (
	"context"
	"errors"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/builds"
)

// Worker keeps every stage in a mode=max export. BuildKit's exporter knows where only
// the result's own blobs are, and silently drops a stage that has other lazy layers.
type Worker struct {
	worker.Worker
	Catalog *blobs.Catalog
}

// LoadRef does so only for exports. A step must not get a hit on layers whose source the build has not named.
func (w Worker) LoadRef(ctx context.Context, id string, hidden bool) (cache.ImmutableRef, error) {
	current := builds.Exporting(ctx)
	if current == nil {
		return w.Worker.LoadRef(ctx, id, hidden)
	}
	stock := solver.CacheOptGetterOf(ctx)
	ref, err := w.Worker.LoadRef(solver.WithCacheOptGetter(ctx, func(ancestors bool, keys ...any) map[any]any {
		found := map[any]any{}
		if stock != nil {
			found = stock(ancestors, keys...)
		}
		for _, key := range keys {
			if blob, ok := key.(cache.DescHandlerKey); ok && found[key] == nil {
				if handler := w.handlerFor(ctx, current, digest.Digest(blob)); handler != nil {
					found[key] = handler
				}
			}
		}
		return found
	}), id, hidden)
	if errors.As(err, new(cache.NeedsRemoteProviderError)) {
		bklog.G(ctx).Warnf("a step is left out of the export: %v", err)
	}
	return ref, err
}

// handlerFor returns nil for a blob that may be gone, which would fail the whole export.
func (w Worker) handlerFor(ctx context.Context, current *builds.Build, blob digest.Digest) *cache.DescHandler {
	described, ok := w.Catalog.Describe(blob)
	if !ok {
		return nil
	}
	if !current.IsAvailable(blob, func() bool {
		return w.Catalog.NamedSince(blob, current.Start) || fetch.Probe(ctx, w.Catalog.Source(blob), described.Index.BlobSize) == nil
	}) {
		return nil
	}
	return &cache.DescHandler{
		Provider:    func(session.Group) content.Provider { return w.Catalog },
		Annotations: described.StargzAnnotations,
	}
}
