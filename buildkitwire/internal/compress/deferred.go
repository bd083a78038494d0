package compress

import (
	"context"
	"io"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
)

// Sparing is a compression type that makes BuildKit convert every layer of a chain except those in Spared. BuildKit
// stores the results as usual.
type Sparing struct {
	compression.Type
	Spared map[digest.Digest]bool
}

// NeedsConversion implements compression.Type.
func (s *Sparing) NeedsConversion(ctx context.Context, store content.Store, desc ocispec.Descriptor) (bool, error) {
	if s.Spared[desc.Digest] {
		return false, nil
	}
	return s.Type.NeedsConversion(ctx, store, desc)
}

// prepareDeferredLayers downloads the lazy layers that are about to be converted, and excludes the other lazy layers from
// conversion. BuildKit itself would download with the handlers with which each record below ref was created, but
// their client may have disconnected, and after a restart there are no handlers.
func (c *Converter) prepareDeferredLayers(ctx context.Context, ref cache.ImmutableRef, wanted compression.Type) (
	compression.Type, error,
) {
	sparing := &Sparing{wanted, map[digest.Digest]bool{}}
	downloads, downloading := errgroup.WithContext(ctx)
	for _, described := range c.Downloader.UnstoredLayers(ctx, ref) {
		blob := described.Blob
		if needed, err := wanted.NeedsConversion(ctx, c.Store, described.Descriptor()); needed || err != nil {
			downloads.Go(func() error {
				done := progress.OneOff(ctx, "downloading "+blob.String())
				return done(c.Downloader.Download(downloading, blob, described.Index.BlobSize, io.Discard))
			})
		} else {
			sparing.Spared[blob] = true
		}
	}
	if err := downloads.Wait(); err != nil || len(sparing.Spared) == 0 {
		return wanted, err
	}
	return sparing, nil
}
