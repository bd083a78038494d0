package caches

import (
	"context"
	"sync"
	"time"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/progress"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// importedCache implements builds.Cache.
//
// BuildKit shows a record's descriptors only to the worker that loads it. So the cache
// is resolved a second time, for a worker that loads nothing and hands them back.
type importedCache struct {
	records     solver.CacheManager
	descriptors func() (solver.CacheManager, error)
}

func newImportedCache(ctx context.Context, opened Cache, records solver.CacheManager) importedCache {
	const patience = time.Minute
	c := importedCache{records, sync.OnceValues(func() (solver.CacheManager, error) {
		quiet, cancel := context.WithTimeout(progress.WithProgress(context.WithoutCancel(ctx), nil), patience)
		defer cancel()
		return opened.Resolve(quiet, opened.Manifest, records.ID(), describingWorker{})
	})}
	// Without a digest to ask for, a later reading could find that another build has replaced the cache.
	if opened.Manifest.Digest == "" && c.IsChunked() {
		go c.descriptors() //nolint:errcheck // Original asks again
	}
	return c
}

func (c importedCache) IsChunked() bool { return hasKey(c.records, chunkedMarker) }

func hasKey(records solver.CacheManager, key digest.Digest) bool {
	keys, _ := records.Query(nil, 0, key, 0) // a cache that fails has none
	return len(keys) > 0
}

func (c importedCache) Original(ctx context.Context, diffID digest.Digest) (builds.Blob, bool) {
	if !hasKey(c.records, originalKey(diffID)) {
		return builds.Blob{}, false
	}
	described, err := c.descriptors()
	if err != nil {
		bklog.G(ctx).Warnf("the cache's original of layer %s cannot be used: %v", diffID, err)
		return builds.Blob{}, false
	}
	for _, remote := range remotesOf(ctx, described, originalKey(diffID)) {
		if layers := remote.Descriptors; len(layers) == 1 && isStoredAsOriginal(layers[0]) && manifests.DiffID(layers[0]) == diffID {
			return builds.Blob{Descriptor: layers[0], Provider: remote.Provider}, true
		}
	}
	return builds.Blob{}, false
}

// remotesOf takes a cache that was resolved for a describingWorker.
func remotesOf(ctx context.Context, described solver.CacheManager, key digest.Digest) (remotes []*solver.Remote) {
	keys, _ := described.Query(nil, 0, key, 0)
	for _, key := range keys {
		records, _ := described.Records(ctx, key)
		for _, record := range records {
			if result, err := described.Load(ctx, record); err == nil {
				remotes = append(remotes, result.Sys().(*worker.WorkerRef).ImmutableRef.(describedRef).remote)
			}
		}
	}
	return remotes
}

// describingWorker and its refs have nothing behind them. Loading calls only the methods below.
type describingWorker struct{ worker.Worker }

func (describingWorker) ID() string { return "describing" }
func (describingWorker) FromRemote(_ context.Context, remote *solver.Remote) (cache.ImmutableRef, error) {
	return describedRef{remote: remote}, nil
}

type describedRef struct {
	cache.ImmutableRef
	remote *solver.Remote
}

func (describedRef) ID() string                    { return "described" }
func (describedRef) Release(context.Context) error { return nil }
