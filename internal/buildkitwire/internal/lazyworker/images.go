package lazyworker

import (
	"context"
	"maps"
	"slices"

	"github.com/moby/buildkit/cache"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/chunked"
)

// imageAccessor notes the descriptors of pulled images, since BuildKit's
// snapshot labels give neither a layer's size nor its diff ID.
type imageAccessor struct {
	cache.Accessor
	catalog *blobs.Catalog
}

func (a imageAccessor) GetByBlob(ctx context.Context, desc ocispec.Descriptor, parent cache.ImmutableRef, opts ...cache.RefOption) (cache.ImmutableRef, error) {
	a.catalog.Add(desc)
	opts = slices.Clone(opts)
	for i, opt := range opts {
		if handlers, ok := opt.(cache.DescHandlers); ok {
			opts[i] = a.withTOCDigests(handlers)
		}
	}
	return a.Accessor.GetByBlob(ctx, chunked.WithTOCDigest(desc), parent, opts...)
}

// withTOCDigests keeps an export from converting a layer that was announced to podman.
func (a imageAccessor) withTOCDigests(handlers cache.DescHandlers) cache.DescHandlers {
	handlers = maps.Clone(handlers)
	for blob, handler := range handlers {
		if described, _ := a.catalog.Describe(blob); described.PodmanAnnotations != nil {
			changed := *handler
			changed.Annotations = chunked.WithTOCDigest(ocispec.Descriptor{MediaType: described.MediaType, Annotations: handler.Annotations}).Annotations
			handlers[blob] = &changed
		}
	}
	return handlers
}
