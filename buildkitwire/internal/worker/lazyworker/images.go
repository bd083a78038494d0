package lazyworker

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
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

type lowestLayersKey struct{}

// WithLowestLayers makes the image that is pulled with the context start with a ref's layers, in place of its own first
// layers. lowest may be nil.
func WithLowestLayers(ctx context.Context, lowest cache.ImmutableRef) context.Context {
	return context.WithValue(ctx, lowestLayersKey{}, lowest)
}

func (a imageAccessor) GetByBlob(ctx context.Context, desc ocispec.Descriptor, parent cache.ImmutableRef,
	opts ...cache.RefOption,
) (cache.ImmutableRef, error) {
	var lowest cache.RefList
	if top, ok := ctx.Value(lowestLayersKey{}).(cache.ImmutableRef); ok {
		lowest = top.LayerChain()
		defer compat.Release(ctx, lowest)
	}
	next := 0
	if parent != nil {
		next = 1 + slices.IndexFunc(lowest, func(record cache.ImmutableRef) bool { return record.ID() == parent.ID() })
	}
	if next < len(lowest) && (parent == nil || next > 0) {
		return lowest[next].Clone(), nil
	}
	a.locations.Add(desc)
	opts = slices.Clone(opts)
	for i, opt := range opts {
		if handlers, ok := opt.(cache.DescHandlers); ok {
			handlers = a.adapted(handlers)
			for _, record := range lowest {
				blob := compat.BlobOf(record)
				handlers[blob] = cmp.Or(record.DescHandler(blob), handlers[blob])
			}
			opts[i] = handlers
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
