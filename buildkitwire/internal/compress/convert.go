package compress

// This file converts layers that already have a blob. The converted blob is added as a variant, and the record keeps
// its original blob.

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// conversions limits how many conversions decompress a blob at the same time, across all builds.
var conversions = make(chan struct{}, parallelLayers())

// convert returns the layer's blob in the target's format, and the provider of that blob. If the layer's own blob
// already has that format, convert returns it unchanged.
func (p *pipeline) convert(ctx context.Context, record cache.ImmutableRef, own ocispec.Descriptor,
	held content.InfoReaderProvider, t *Target,
) (ocispec.Descriptor, content.InfoReaderProvider, error) {
	if fits, err := p.fits(ctx, own, t.format); fits || err != nil {
		return own, held, err
	}
	diffID := manifests.DiffID(own)
	if variant, ok := p.variantOf(ctx, own.Digest, t.format); ok {
		if variant.Annotations[labels.LabelUncompressed] == "" {
			variant.Annotations[labels.LabelUncompressed] = diffID.String()
		}
		return variant, p.Store, nil
	}
	l, isStreamed := p.streamedLayer(own.Digest)
	if isStreamed {
		if imported, ok := p.importedCopy(l, t.format); ok {
			return imported.Descriptor, imported, nil
		}
	}
	var converted ocispec.Descriptor
	if p.started(record.ID(), t.format) != nil { // the job started before an image output gave the layer its own blob
		converted, _ = p.compressFor(ctx, p.changesOf(record, true), t.now())
	} else if isStreamed {
		converted, _ = p.compressFor(ctx, tarOf(l), t.now())
	}
	if converted.Digest == "" || manifests.DiffID(converted) != diffID {
		var err error
		if converted, err = p.convertBlob(ctx, own, held, t); err != nil {
			return own, nil, fmt.Errorf("converting layer %s to %s: %w", own.Digest, Name, err)
		}
	}
	if err := compat.AddVariant(ctx, p.Store, p.Leases, record, converted); err != nil {
		return own, nil, err
	}
	info, err := p.Store.Info(ctx, converted.Digest)
	return compat.DescriptorOf(info), p.Store, err
}

func (p *pipeline) convertBlob(ctx context.Context, own ocispec.Descriptor, held content.Provider, t *Target) (
	ocispec.Descriptor, error,
) {
	// Download a lazy layer through our reader. BuildKit would use the handlers with which the record was created,
	// but their client may have disconnected, and after a restart there are no handlers.
	if p.Locations.Get(own.Digest).IsDeferred && !p.Blobs.IsStored(ctx, own.Digest) {
		done := progress.OneOff(ctx, "downloading "+own.Digest.String())
		if err := done(p.Downloader.Download(ctx, own.Digest, own.Size, io.Discard)); err != nil {
			return own, err
		}
	}
	stored, err := held.ReaderAt(ctx, own) // makes BuildKit download any other blob that is not stored
	if err != nil {
		return own, err
	}
	_ = stored.Close()
	select {
	case conversions <- struct{}{}:
		defer func() { <-conversions }()
	case <-ctx.Done():
		return own, context.Cause(ctx)
	}
	return p.compressFor(ctx, p.decompressed(own), t.now())
}

// fits reports whether a blob already has the given format. It reads only the end of the blob, and only if the format
// is for an image.
func (p *pipeline) fits(ctx context.Context, desc ocispec.Descriptor, f format) (bool, error) {
	if needsIndex(desc) || f.layout == sharedFrames || !chunked.Is(desc) {
		return !needsIndex(desc), nil
	}
	if described, _ := p.Locations.Describe(desc.Digest); described.PodmanAnnotations != nil {
		return true, nil
	}
	ask, _ := p.layouts.LoadOrStore(desc.Digest, sync.OnceValues(func() (bool, error) {
		return index.SharesFrames(fetch.ReaderAt(ctx, p.Blobs.Source(desc.Digest)), desc.Size)
	}))
	sharesFrames, err := ask()
	// If the location table does not know the blob, only BuildKit can read it, so convert it.
	if _, isKnown := p.Locations.Describe(desc.Digest); err != nil && !isKnown {
		return false, nil
	}
	return !sharesFrames, err
}

// variantOf searches the stored blobs of the same tar for one that has the given format.
func (p *pipeline) variantOf(ctx context.Context, blob digest.Digest, f format) (ocispec.Descriptor, bool) {
	variants := compat.Variants(ctx, p.Store, blob)
	i := slices.IndexFunc(variants, func(variant ocispec.Descriptor) bool {
		fits, _ := p.fits(ctx, variant, f)
		return fits && chunked.Is(variant)
	})
	if i < 0 {
		return ocispec.Descriptor{}, false
	}
	return variants[i], true
}

// importedCopy finds a zstd:chunked copy of a streamed layer in the build's imported caches. Such a copy exists, for
// example, after a change to the step directly above a base image. The copy's diff ID is unverified, so its index is
// checked against our own tar.
func (p *pipeline) importedCopy(l layer.Layer, f format) (blobs.Copy, bool) {
	if f.layout != sharedFrames {
		return blobs.Copy{}, false
	}
	find, _ := p.copies.LoadOrStore(l.Blob, sync.OnceValues(func() (blobs.Copy, bool) {
		for _, imported := range p.build.ImportedCopiesOf(l.DiffID) {
			if chunked.Is(imported.Descriptor) && imported.Digest != l.Blob && p.check(imported, l) == nil {
				return imported, true
			}
		}
		return blobs.Copy{}, false
	}))
	return find()
}

func (p *pipeline) check(imported blobs.Copy, l layer.Layer) error {
	ref, _ := chunked.RefOf(imported.Descriptor)
	opened, err := index.OpenAny(fetch.ReaderAt(p.build.Context(), imported.Source()), ref)
	if err != nil {
		return err
	}
	file, err := os.Open(l.Tar)
	if err != nil {
		return err
	}
	defer file.Close()
	defer context.AfterFunc(p.build.Context(), func() { _ = file.Close() })()
	return opened.Check(file)
}
