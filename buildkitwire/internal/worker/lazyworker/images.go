package lazyworker

import (
	"context"
	"maps"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// imageAccessor notes the descriptors of pulled images, since BuildKit's
// snapshot labels give neither a layer's size nor its diff ID.
type imageAccessor struct {
	cache.Accessor
	locations *locations.Table
	blobs     *blobs.Reader
}

func (a imageAccessor) GetByBlob(ctx context.Context, desc ocispec.Descriptor, parent cache.ImmutableRef,
	opts ...cache.RefOption,
) (cache.ImmutableRef, error) {
	a.locations.Add(desc)
	opts = slices.Clone(opts)
	for i, opt := range opts {
		if handlers, ok := opt.(cache.DescHandlers); ok {
			opts[i] = a.adapted(handlers)
		}
	}
	return a.Accessor.GetByBlob(ctx, chunked.WithTOCDigest(desc), parent, opts...)
}

// adapted returns handlers that download through our reader. They also stop an export from converting a layer whose
// index has podman's annotations.
func (a imageAccessor) adapted(handlers cache.DescHandlers) cache.DescHandlers {
	handlers = maps.Clone(handlers)
	for blob, handler := range handlers {
		changed := *handler
		changed.Provider = func(group session.Group) content.Provider { return a.blobs.ProviderBefore(handler.Provider(group)) }
		if described, _ := a.locations.Describe(blob); described.PodmanAnnotations != nil {
			desc := ocispec.Descriptor{MediaType: described.MediaType, Annotations: handler.Annotations}
			changed.Annotations = chunked.WithTOCDigest(desc).Annotations
		}
		handlers[blob] = &changed
	}
	return handlers
}
