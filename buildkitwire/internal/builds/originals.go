package builds

import (
	"context"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
)

// Cache is one that a build has imported.
type Cache interface {
	// Original returns the blob that a layer had before it was made zstd:chunked, if the cache keeps it.
	Original(ctx context.Context, diffID digest.Digest) (Blob, bool)
}

// Import notes a cache.
func (b *Build) Import(cache Cache) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.caches = append(b.caches, cache)
}

// Original looks for the blob of a layer that this or an earlier build made. One that the
// caches list may have been collected since: then only its media type is of use.
func (b *Build) Original(ctx context.Context, diffID digest.Digest, store content.InfoReaderProvider) (found Blob, isAvailable bool) {
	b.mu.Lock()
	caches := slices.Clone(b.caches)
	b.mu.Unlock()
	for _, cache := range caches {
		original, ok := cache.Original(ctx, diffID)
		if !ok {
			continue
		}
		if _, err := store.Info(ctx, original.Digest); err == nil {
			return Blob{original.Descriptor, store}, true
		}
		found = original
		if b.IsAvailable(found.Digest, func() bool { return original.IsThere(ctx) }) {
			b.Use(found)
			return found, true
		}
	}
	return found, false
}
