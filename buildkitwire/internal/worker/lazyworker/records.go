package lazyworker

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// records lets every build use the records of lazy layers. BuildKit opens such a record, or any record above it, only
// if the caller supplies the blob's source. For deferred layers, the location table supplies it. See compat's
// TestAssumeALazyRecordOpensWithAnyHandlers.
type records struct {
	cache.Manager
	worker *Worker
}

func (r records) handlerFor(blob digest.Digest) *cache.DescHandler {
	if described, ok := r.worker.locations.Describe(blob); ok && r.worker.locations.Get(blob).IsDeferred {
		return r.worker.blobs.Handler(described)
	}
	return nil
}

func (r records) Get(ctx context.Context, id string, progress progress.Controller, options ...cache.RefOption) (
	cache.ImmutableRef, error,
) {
	return compat.OpenWith(options, r.handlerFor, func(options ...cache.RefOption) (cache.ImmutableRef, error) {
		return r.Manager.Get(ctx, id, progress, options...)
	})
}

func (r records) GetMutable(ctx context.Context, id string, options ...cache.RefOption) (cache.MutableRef, error) {
	return compat.OpenWith(options, r.handlerFor, func(options ...cache.RefOption) (cache.MutableRef, error) {
		return r.Manager.GetMutable(ctx, id, options...)
	})
}

func (r records) DiskUsage(ctx context.Context, info client.DiskUsageInfo) ([]*client.UsageInfo, error) {
	ctx, err := r.worker.measuring(ctx)
	if err != nil {
		return nil, err
	}
	return r.Manager.DiskUsage(ctx, info)
}

// Prune handles explicit prunes and BuildKit's garbage collection.
func (r records) Prune(ctx context.Context, pruned chan client.UsageInfo, rules ...client.PruneInfo) error {
	if slices.EqualFunc(rules, r.worker.GCPolicy(), func(a, b client.PruneInfo) bool { return reflect.DeepEqual(a, b) }) {
		r.worker.localCopies.DropChunks(ctx)
	}
	measuring, err := r.worker.measuring(ctx)
	if err == nil {
		err = r.Manager.Prune(measuring, pruned, rules...)
	}
	return errors.Join(err, r.worker.forgetPruned(ctx))
}

// forgetPruned releases the blobs that no record uses any more.
func (w *Worker) forgetPruned(ctx context.Context) error {
	start, blobs := time.Now(), map[digest.Digest]bool{}
	all, err := compat.RecordsWithBlobs(w.MetadataStore)
	if err != nil {
		return err
	}
	for _, record := range all {
		blobs[record.Layer.Digest] = true
	}
	ofMounts, err := w.cacheMountBlobs(ctx, w.CacheMgr)
	if err != nil {
		return err
	}
	for _, blob := range ofMounts {
		blobs[blob] = true
	}
	w.downloader.ForgetAllBut(ctx, blobs, start)
	return nil
}
