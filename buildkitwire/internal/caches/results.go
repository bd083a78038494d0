package caches

import (
	"context"
	"errors"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/worker"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// Results keeps the steps that were built on lazy layers. BuildKit forgets a result that it
// cannot load, and after each prune or garbage collection it tries with no build to say where blobs are.
// See compat's TestAssumeALazyResultExistsOnlyForOneWhoKnowsItsBlobs.
type Results struct {
	solver.CacheResultStorage
	Worker worker.Worker
}

// Exists implements solver.CacheResultStorage.
func (r Results) Exists(ctx context.Context, id string) bool {
	refID, ours := compat.RecordIDOf(id, r.Worker)
	if !ours || solver.CacheOptGetterOf(ctx) != nil {
		return r.CacheResultStorage.Exists(ctx, id)
	}
	ref, err := r.Worker.LoadRef(ctx, refID, true)
	if ref != nil {
		_ = ref.Release(context.WithoutCancel(ctx))
	}
	return err == nil || errors.As(err, new(cache.NeedsRemoteProviderError))
}
