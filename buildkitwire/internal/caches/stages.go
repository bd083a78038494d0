package caches

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/fetch"
)

// Worker keeps every stage in a mode=max export. BuildKit's exporter knows where only
// the result's own blobs are, and silently drops a stage that has other lazy layers.
type Worker struct {
	worker.Worker
	Catalog *blobs.Catalog
}

type buildKey struct{}

type build struct {
	start     time.Time
	reachable sync.Map // blob → func() bool
}

// WithBuild marks the context of a Solve call. Its exports get the mark, and its steps do
// not: they must not get a hit on layers whose source the build has not named.
func WithBuild(ctx context.Context) context.Context {
	return context.WithValue(ctx, buildKey{}, &build{start: time.Now()})
}

// LoadRef implements worker.Worker.
func (w Worker) LoadRef(ctx context.Context, id string, hidden bool) (cache.ImmutableRef, error) {
	current, exporting := ctx.Value(buildKey{}).(*build)
	if !exporting {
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
func (w Worker) handlerFor(ctx context.Context, current *build, blob digest.Digest) *cache.DescHandler {
	described, ok := w.Catalog.Describe(blob)
	if !ok {
		return nil
	}
	reachable, _ := current.reachable.LoadOrStore(blob, sync.OnceValue(func() bool {
		return w.Catalog.NamedSince(blob, current.start) || fetch.Probe(ctx, w.Catalog.Source(blob), described.Index.BlobSize) == nil
	}))
	if !reachable.(func() bool)() {
		return nil
	}
	return &cache.DescHandler{
		Provider:    func(session.Group) content.Provider { return placeProvider{blobs.Place{Source: w.Catalog.Source}} },
		Annotations: described.StargzAnnotations,
	}
}
