package compress

// This file decides which of a chain's layers to compress, and from which source.

import (
	"context"
	"maps"
	"os"
	"runtime"
	"slices"
	"sync"

	"github.com/moby/buildkit/cache"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// prepareChain compresses some layers of ref's chain. It returns the new blobs by record, and the position of the first repeat.
func (p *pipeline) prepareChain(ctx context.Context, ref cache.ImmutableRef, chain, layers cache.RefList, d demand) (
	made map[string]ocispec.Descriptor, firstRepeat int, err error,
) {
	if err := ref.Finalize(ctx); err != nil || isForWindows(chain) {
		return nil, -1, err
	}
	made = p.prepareAll(ctx, layers, d)
	if firstRepeat = p.firstRepeat(ctx, chain, d.formats[0]); firstRepeat < 0 { // compress any repeats that this chain cannot use
		d.includesRepeats = true
		repeats := slices.DeleteFunc(slices.Clone(layers), func(record cache.ImmutableRef) bool { return !p.isRepeat(record) })
		maps.Copy(made, p.prepareAll(ctx, repeats, d))
	}
	return made, firstRepeat, nil
}

// prepareAll compresses layers in parallel, and returns the new blobs of the records that had none.
func (p *pipeline) prepareAll(ctx context.Context, chain cache.RefList, d demand) map[string]ocispec.Descriptor {
	var mu sync.Mutex
	made := map[string]ocispec.Descriptor{}
	var layers errgroup.Group
	layers.SetLimit(parallelLayers())
	for _, record := range slices.Backward(chain) { // top first, because a step's own layer is the slowest per byte
		if _, isStreamed := p.streamedLayer(compat.BlobOf(record)); !isStreamed && !p.canDiff(record) {
			continue
		}
		layers.Go(func() error {
			if desc, ok := p.prepare(ctx, record, d); ok {
				mu.Lock()
				defer mu.Unlock()
				made[record.ID()] = desc
			}
			return nil
		})
	}
	_ = layers.Wait()
	return made
}

// parallelLayers returns how many layers are compressed at once. The number is small, because one layer can already
// use every core, and each layer needs its own buffers.
func parallelLayers() int { return runtime.GOMAXPROCS(0) + 1 }

// canDiff reports whether a record has no blob yet, and we can create one from the record's directory.
func (c *Converter) canDiff(record cache.ImmutableRef) bool {
	// If this variable is set, BuildKit fails when its overlay differ fails, instead of falling back to our differ.
	return compat.BlobOf(record) == "" && !isDiffOfTwo(record) && c.IsOverlay &&
		os.Getenv("BUILDKIT_DEBUG_FORCE_OVERLAY_DIFF") == ""
}

func isDiffOfTwo(record cache.ImmutableRef) bool {
	_, isLayer := compat.ParentOf(record)
	return !isLayer
}

// isForWindows reports whether a chain has Windows layers, whose tars BuildKit writes in a special format.
func isForWindows(chain cache.RefList) bool {
	return slices.ContainsFunc(chain, func(record cache.ImmutableRef) bool { return record.GetLayerType() == "windows" })
}

func (c *Converter) streamedLayer(blob digest.Digest) (layer.Layer, bool) {
	if c.Layers == nil {
		return layer.Layer{}, false
	}
	return c.Layers.StreamedLayer(blob)
}

// prepare compresses one layer, without downloading it. For a step's layer that has no blob yet, it returns the new
// blob. For a layer whose blob is stored, it only runs the conversion. Failures are left for BuildKit's differ or
// convertAll to retry.
func (p *pipeline) prepare(ctx context.Context, record cache.ImmutableRef, d demand) (_ ocispec.Descriptor, isOwn bool) {
	if p.canDiff(record) {
		desc, err := p.compressStep(ctx, record, d)
		return desc, err == nil
	}
	if d = d.withoutGzip(); len(d.formats) == 0 {
		return ocispec.Descriptor{}, false
	}
	stored, err := p.Store.Info(ctx, compat.BlobOf(record))
	own := compat.DescriptorOf(stored)
	if _, hasVariant := p.variantOf(ctx, own.Digest, d.formats[0]); err != nil || hasVariant || p.Locations.IsChunked(own) {
		return ocispec.Descriptor{}, false
	}
	if l, isStreamed := p.streamedLayer(own.Digest); isStreamed {
		if _, isImported := p.importedCopy(l, d.formats[0]); !isImported {
			_, _ = p.compressFor(ctx, tarOf(l), d)
		}
	} else if needsIndex(own) && p.started(record.ID(), d.formats[0]) == nil {
		_, _ = p.compressFor(ctx, p.decompressed(own), d)
	}
	return ocispec.Descriptor{}, false
}
