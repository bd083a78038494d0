package builds

import (
	"context"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// Cache is one that a build has imported.
type Cache interface {
	// IsChunked reports whether it was exported as zstd:chunked.
	IsChunked() bool
	// Original returns the blob that a layer had before it was made zstd:chunked, if the cache keeps it.
	Original(ctx context.Context, diffID digest.Digest) (Blob, bool)
}

// Import notes a cache.
func (b *Build) Import(cache Cache) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.caches = append(b.caches, cache)
}

func (b *Build) imported() []Cache {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.caches)
}

// MayBeConverted reports whether a layer may have had another blob before a cache made it zstd:chunked.
func (b *Build) MayBeConverted(desc ocispec.Descriptor) bool {
	return chunked.Is(desc) || chunked.IsZstd(desc) && slices.ContainsFunc(b.imported(), Cache.IsChunked)
}

// Original looks for the blob of a layer that this or an earlier build made. One that the
// caches list may have been collected since: then only its media type is of use.
func (b *Build) Original(ctx context.Context, diffID digest.Digest, store content.InfoReaderProvider) (found Blob, isAvailable bool) {
	for _, cache := range b.imported() {
		original, ok := cache.Original(ctx, diffID)
		if !ok {
			continue
		}
		if _, err := store.Info(ctx, original.Digest); err == nil {
			return Blob{original.Descriptor, store}, true
		}
		found = original
		if b.IsAvailable(found.Digest, func() bool { return original.isThere(ctx) }) {
			b.Use(found)
			return found, true
		}
	}
	return found, false
}
