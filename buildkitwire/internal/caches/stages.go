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

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/fetch"
)

// LoadRef keeps every stage in a mode=max export. BuildKit's exporter knows where only
// the result's own blobs are, and silently drops a stage that has other lazy layers.
//
// Outside an export it is the worker's own method. A step must not get a hit on layers whose source the build has not named.
func (m *Manager) LoadRef(ctx context.Context, w worker.Worker, id string, hidden bool) (cache.ImmutableRef, error) {
	current := builds.Exporting(ctx)
	if current == nil {
		return w.LoadRef(ctx, id, hidden)
	}
	stock := solver.CacheOptGetterOf(ctx)
	ref, err := w.LoadRef(solver.WithCacheOptGetter(ctx, func(ancestors bool, keys ...any) map[any]any {
		found := map[any]any{}
		if stock != nil {
			found = stock(ancestors, keys...)
		}
		for _, key := range keys {
			if blob, ok := key.(cache.DescHandlerKey); ok && found[key] == nil {
				if handler := m.handlerFor(ctx, current, digest.Digest(blob)); handler != nil {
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
func (m *Manager) handlerFor(ctx context.Context, current *builds.Build, blob digest.Digest) *cache.DescHandler {
	described, ok := m.Catalog.Describe(blob)
	if !ok {
		return nil
	}
	if !current.IsAvailable(blob, func() bool {
		return m.Catalog.NamedSince(blob, current.Start) || fetch.Probe(ctx, m.Catalog.Source(blob), described.Index.BlobSize) == nil
	}) {
		return nil
	}
	return &cache.DescHandler{
		Provider:    func(session.Group) content.Provider { return m.Catalog },
		Annotations: described.StargzAnnotations,
	}
}
