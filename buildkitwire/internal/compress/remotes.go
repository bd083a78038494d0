package compress

import (
	"context"
	"os"
	"runtime"
	"slices"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// Layers gives access to data that a lazy worker already has, which saves work during compression.
type Layers interface {
	// StreamedLayer finds a blob whose verified tar is on disk.
	StreamedLayer(blob digest.Digest) (layer.Layer, bool)
}

// Converter returns a ref's blobs, and creates the blobs that must be zstd:chunked.
type Converter struct {
	Store      content.Store
	Leases     leases.Manager
	Records    cache.Manager
	Locations  *locations.Table
	Blobs      *blobs.Reader
	Downloader blobs.Downloader
	// WorkerDir is the worker's directory, which contains Store.
	WorkerDir string
	// IsOverlay is set if snapshots are overlayfs directories, and the worker has our [Differ].
	IsOverlay bool
	// Layers is nil if layers cannot be lazy.
	Layers Layers

	shared jobTable
}

// GetRemotes replaces the ref's own GetRemotes method. It never lets BuildKit force zstd:chunked, because forcing
// costs several database commits for every layer of every record, even if no layer needs conversion.
func (c *Converter) GetRemotes(ctx context.Context, request compat.BlobsRequest) (_ []*solver.Remote, err error) {
	ref := request.Ref
	if ref == nil {
		return nil, nil
	}
	wanted, isChunked := request.Compression.Type.(compressionType)
	if !isChunked {
		if request.Compression.Force {
			if request.Compression.Type, err = c.prepareDeferredLayers(ctx, ref, request.Compression.Type); err != nil {
				return nil, err
			}
		}
		return compat.WithLazyBlobs(request.Stock(ctx))
	}
	p, chain := wanted.target.pipeline, ref.LayerChain()
	defer compat.Release(ctx, chain)
	making, request := ctx, request.With(request.Compression).Unforced()
	if request.Create {
		if err := ref.Finalize(ctx); err != nil {
			return nil, err
		}
		if made := p.prepareAll(ctx, chain, wanted.target); len(made) > 0 {
			supplied := supply{wanted, made, wanted.target.format}
			making, request.Compression.Type = supplied.in(ctx), supplied
		}
	}
	remotes, err := request.Stock(making)
	if err != nil {
		return nil, err
	}
	if err := p.convertAll(ctx, chain, remotes[0], wanted.target); err != nil {
		return nil, err
	}
	return remotes, p.applyLevel(ctx, chain, remotes[0], wanted.target)
}

// prepareAll compresses the chain's layers in parallel, and returns the new blobs of the records that had none.
func (p *pipeline) prepareAll(ctx context.Context, chain cache.RefList, t *target) map[string]ocispec.Descriptor {
	if isForWindows(chain) {
		return nil
	}
	var mu sync.Mutex
	made := map[string]ocispec.Descriptor{}
	var layers errgroup.Group
	layers.SetLimit(parallelLayers())
	for _, record := range slices.Backward(chain) { // top first, because a step's own layer is the slowest per byte
		if _, isStreamed := p.streamedLayer(compat.BlobOf(record)); !isStreamed && !p.canDiff(record) {
			continue
		}
		layers.Go(func() error {
			if desc, ok := p.prepare(ctx, record, t.now()); ok {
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
	_, isLayer := compat.ParentOf(record)
	// If this variable is set, BuildKit fails when its overlay differ fails, instead of falling back to our differ.
	return compat.BlobOf(record) == "" && isLayer && c.IsOverlay && os.Getenv("BUILDKIT_DEBUG_FORCE_OVERLAY_DIFF") == ""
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
		desc, err := p.compressFor(ctx, p.changesOf(record), d)
		return desc, err == nil
	}
	stored, err := p.Store.Info(ctx, compat.BlobOf(record))
	own := compat.DescriptorOf(stored)
	if _, hasVariant := p.variantOf(ctx, own.Digest, d.format); err != nil || hasVariant || p.Locations.IsChunked(own) {
		return ocispec.Descriptor{}, false
	}
	if l, isStreamed := p.streamedLayer(own.Digest); isStreamed {
		if _, isImported := p.importedCopy(l, d.format); !isImported {
			_, _ = p.compressFor(ctx, tarOf(l), d)
		}
	} else if needsIndex(own) && p.started(record.ID(), d.format) == nil {
		_, _ = p.compressFor(ctx, p.decompressed(own), d)
	}
	return ocispec.Descriptor{}, false
}

// convertAll replaces each of a chain's blobs that is not in the target's format.
func (p *pipeline) convertAll(ctx context.Context, chain cache.RefList, remote *solver.Remote, t *target) error {
	held, provider := remote.Provider, contentutil.NewMultiProvider(remote.Provider)
	layers, ctx := errgroup.WithContext(ctx)
	for i, desc := range remote.Descriptors {
		if t.format.sharesFrames && !needsIndex(desc) {
			continue
		}
		layers.Go(func() error {
			converted, from, err := p.convert(ctx, chain[i], desc, held, t)
			if err == nil && converted.Digest != desc.Digest {
				remote.Descriptors[i] = compat.WithCreationTimeOf(desc, converted)
				provider.Add(converted.Digest, from)
			}
			return err
		})
	}
	err := layers.Wait()
	remote.Provider = convertedProvider{provider, held}
	return err
}

// convertedProvider forwards Unlazy, which exporters call to download all blobs in parallel.
type convertedProvider struct {
	*contentutil.MultiProvider
	held content.InfoReaderProvider
}

func (p convertedProvider) Unlazy(ctx context.Context) error {
	if held, ok := p.held.(cache.Unlazier); ok {
		return held.Unlazy(ctx)
	}
	return nil
}
