package compress

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/plugins/content/local"
	"github.com/moby/buildkit/cache"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/converter"
	"github.com/moby/buildkit/util/leaseutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// convertTars makes the zstd:chunked form of a chain's streamed layers from their tars. BuildKit
// would decompress each blob again. Meanwhile, it compresses the layers that the build has made.
func (c *Converter) convertTars(ctx context.Context, ref cache.ImmutableRef, create bool, config cacheconfig.RefConfig, group session.Group) error {
	if c.StreamedLayer == nil {
		return nil
	}
	chain := ref.LayerChain()
	defer chain.Release(context.WithoutCancel(ctx)) //nolint:errcheck // only clones
	ownLayers, ctx := errgroup.WithContext(ctx)
	startOwnLayers := sync.OnceFunc(func() {
		ownLayers.Go(func() error {
			_, err := unforcedRemotes(ctx, ref, create, config, group)
			return err
		})
	})
	// One at a time: a conversion uses every core, and each would have buffers of its own.
	for _, record := range chain {
		if l, ok := c.StreamedLayer(compat.BlobOf(record)); ok && ctx.Err() == nil && c.lacksIndex(ctx, l.Blob) {
			startOwnLayers()
			_, err := c.conversions.Do(ctx, l.Blob.String(), func(ctx context.Context) (struct{}, error) {
				return struct{}{}, c.convertTar(ctx, record, l, config.Compression)
			})
			if err != nil && ctx.Err() == nil {
				bklog.G(ctx).Warnf("layer %s is converted from its blob: %v", l.Blob, err)
			}
		}
	}
	return ownLayers.Wait()
}

// lacksIndex reports whether a blob is stored, and has no zstd:chunked form yet.
func (c *Converter) lacksIndex(ctx context.Context, blob digest.Digest) bool {
	stored, err := c.Store.Info(ctx, blob)
	return err == nil && !chunked.Is(compat.DescriptorOf(stored)) && !slices.ContainsFunc(compat.Variants(ctx, c.Store, blob), chunked.Is)
}

func (c *Converter) convertTar(ctx context.Context, record cache.RefMetadata, l layer.Layer, config compression.Config) error {
	if !c.lacksIndex(ctx, l.Blob) { // another export has just done it
		return nil
	}
	ctx, dropLease, err := leaseutil.WithLease(ctx, c.Leases, leaseutil.MakeTemporary)
	if err != nil {
		return err
	}
	defer dropLease(context.WithoutCancel(ctx)) //nolint:errcheck // it expires

	store, tar := storeWithTar{c.Store, l}, ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayer, Digest: l.DiffID}
	convert, err := converter.New(ctx, store, tar, config)
	if err != nil {
		return err
	}
	converted, err := convert(ctx, store, tar)
	if err != nil {
		return err
	}
	if manifests.DiffID(*converted) != l.DiffID {
		return errors.New("its tar has changed on disk")
	}
	return compat.AddVariant(ctx, c.Store, c.Leases, record, *converted)
}

// storeWithTar also holds one streamed layer's tar, under its diff ID.
type storeWithTar struct {
	content.Store
	layer layer.Layer
}

func (s storeWithTar) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	if desc.Digest == s.layer.DiffID {
		return local.OpenReader(s.layer.Tar)
	}
	return s.Store.ReaderAt(ctx, desc)
}
