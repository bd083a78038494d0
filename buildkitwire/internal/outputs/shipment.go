package outputs

import (
	"context"
	"fmt"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/moby/buildkit/util/progress"
	"github.com/moby/buildkit/util/progress/logs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
)

// shipment is the content provider for an image's layers. Each layer is downloaded and stored when it is first read.
// A cache blob that an original replaces is never downloaded.
type shipment struct {
	content.InfoReaderProvider
	outputs   *Outputs
	records   []cache.RefMetadata
	layers    []ocispec.Descriptor
	originals map[int]blobs.Copy // by position
}

// withOriginals returns a ref's chain with some of its blobs replaced, by position.
func (o *Outputs) withOriginals(ctx context.Context, ref cache.ImmutableRef, held *solver.Remote,
	originals map[int]blobs.Copy,
) *solver.Remote {
	s := &shipment{InfoReaderProvider: held.Provider, outputs: o, layers: slices.Clone(held.Descriptors), originals: originals}
	for i, original := range originals {
		s.layers[i] = original.InPlaceOf(s.layers[i])
	}
	chain := ref.LayerChain()
	defer compat.Release(ctx, chain)
	for _, record := range chain {
		s.records = append(s.records, record)
	}
	return &solver.Remote{Descriptors: s.layers, Provider: s}
}

func (s *shipment) positionOf(blob digest.Digest) (position int, isOriginal bool) {
	for position, original := range s.originals {
		if original.Digest == blob {
			return position, true
		}
	}
	return 0, false
}

func (s *shipment) Info(ctx context.Context, blob digest.Digest) (content.Info, error) {
	if position, ok := s.positionOf(blob); ok {
		return s.originals[position].Info(ctx, blob)
	}
	return s.InfoReaderProvider.Info(ctx, blob)
}

func (s *shipment) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	position, ok := s.positionOf(desc.Digest)
	if !ok {
		return s.InfoReaderProvider.ReaderAt(ctx, desc)
	}
	if err := s.store(ctx, position); err != nil {
		return nil, fmt.Errorf("layer %s: %w", desc.Digest, err)
	}
	return s.outputs.Store.ReaderAt(ctx, desc)
}

// store downloads an original blob, and keeps it for as long as BuildKit keeps the layer's record.
func (s *shipment) store(ctx context.Context, position int) error {
	o, original := s.outputs, s.originals[position]
	// Keep this layer and the layers below it. Stock would have downloaded this blob by now, and probably the base
	// image's blobs too.
	for _, record := range s.records[:position+1] {
		o.Locations.MarkDeferred(compat.BlobOf(record))
	}
	err := compat.HoldBlob(ctx, o.Leases, s.records[position], original.Digest)
	if _, missing := o.Store.Info(ctx, original.Digest); err != nil || missing == nil {
		return err
	}
	done := progress.OneOff(ctx, "downloading "+original.Digest.String())
	source := original.Annotations[compat.SourceRefAnnotation]
	return done(contentutil.Copy(ctx, o.Store, original, original.Descriptor, source, logs.LoggerFromContext(ctx)))
}

// Unlazy is called by exporters that need every blob.
func (s *shipment) Unlazy(ctx context.Context) error {
	downloads, ctx := errgroup.WithContext(ctx)
	for _, layer := range s.layers {
		downloads.Go(func() error {
			blob, err := s.ReaderAt(ctx, layer)
			if err != nil {
				return err
			}
			return blob.Close()
		})
	}
	return downloads.Wait()
}
