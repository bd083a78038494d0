package compress

import (
	"context"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/util/cpus"
)

// Layers gives access to data that a lazy worker already has, which saves work during compression.
type Layers interface {
	// StreamedLayer finds a blob whose verified tar is on disk.
	StreamedLayer(blob digest.Digest) (layer.Layer, bool)
}

// Converter returns a ref's blobs, and creates those that are zstd:chunked, or gzip for an image.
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
	Layers    Layers
	Allowance *cpus.Allowance

	shared jobTable
}

// GetRemotes replaces the ref's own GetRemotes method. It never lets BuildKit force zstd:chunked, because forcing
// costs several database commits for every layer of every record, even if no layer needs conversion.
func (c *Converter) GetRemotes(ctx context.Context, request compat.BlobsRequest) (_ []*solver.Remote, err error) {
	ref := request.Ref
	if ref == nil {
		return nil, nil
	}
	if wanted, isChunked := request.Compression.Type.(compressionType); isChunked {
		return wanted.target.pipeline.chunkedRemotes(ctx, request.With(request.Compression).Unforced(), wanted.target)
	}
	if request.Compression.Force {
		if request.Compression.Type, err = c.prepareDeferredLayers(ctx, ref, request.Compression.Type); err != nil {
			return nil, err
		}
	} else if build := builds.Exporting(ctx); build != nil {
		return builds.StateOf[*pipeline](build).ownRemotes(ctx, request)
	}
	return compat.WithLazyBlobs(request.Stock(ctx))
}

// ownRemotes returns the blobs that the layers have, or would have but for a repeat.
func (p *pipeline) ownRemotes(ctx context.Context, request compat.BlobsRequest) ([]*solver.Remote, error) {
	stock := func(request compat.BlobsRequest) ([]*solver.Remote, error) {
		return compat.WithLazyBlobs(request.Stock(ctx))
	}
	t := p.firstTarget(gzipBlocks)
	if t == nil {
		return stock(request)
	}
	chain := request.Ref.LayerChain()
	defer compat.Release(ctx, chain)
	if first := p.firstRepeat(ctx, chain, t.format); first >= 0 {
		return p.withRepeats(ctx, request, chain, first, demand{formats: []format{t.format}, isUrgent: true}, stock)
	}
	return stock(request)
}

// MakeBlobs gives a gzip blob to each layer of an image that has no blob yet. The caches' blobs come from the same pass.
func (t *Target) MakeBlobs(ctx context.Context, request compat.BlobsRequest) error {
	p, chain := t.pipeline, request.Ref.LayerChain()
	defer compat.Release(ctx, chain)
	p.mu.Lock()
	d := p.demandOf(true)
	for _, j := range p.jobs { // no step is left to yield to
		j.isUrgent.Store(true)
	}
	p.mu.Unlock()
	d.isUrgent = true
	lacking := slices.DeleteFunc(slices.Clone(chain), func(record cache.ImmutableRef) bool { return compat.BlobOf(record) != "" })
	if p.build.IsReproducible.Load() || len(lacking) == 0 {
		return nil
	}
	request = request.With(compression.Config{Type: ParallelGzip, Level: &t.format.level})
	made, first, err := p.prepareChain(ctx, request.Ref, chain, lacking, d)
	if err != nil || first == 0 {
		return err
	} else if first > 0 {
		request.Ref = chain[first-1]
	}
	if slices.ContainsFunc(chain, p.isRepeat) { // a cache then gets blobs that the records do not lead to
		for _, desc := range made {
			p.build.NewOriginals.Store(manifests.DiffID(desc), desc)
		}
	}
	if slices.ContainsFunc(lacking, isDiffOfTwo) { // only BuildKit's overlay differ gives such a layer stock's tar
		made = nil
	}
	_, err = supply{ParallelGzip, made, t.format}.answer(ctx, request)
	return err
}

func (p *pipeline) chunkedRemotes(ctx context.Context, request compat.BlobsRequest, t *Target) (_ []*solver.Remote, err error) {
	chain := request.Ref.LayerChain()
	defer compat.Release(ctx, chain)
	supplied, first := supply{Type: request.Compression.Type, format: t.format}, p.firstRepeat(ctx, chain, t.format)
	if request.Create {
		if supplied.byRecord, first, err = p.prepareChain(ctx, request.Ref, chain, chain, t.now()); err != nil {
			return nil, err
		}
	}
	if first >= 0 {
		lower := func(request compat.BlobsRequest) ([]*solver.Remote, error) { return p.chunkedRemotes(ctx, request, t) }
		return p.withRepeats(ctx, request, chain, first, t.now(), lower)
	}
	remotes, err := supplied.answer(ctx, request)
	if err != nil {
		return nil, err
	}
	if err := p.convertAll(ctx, chain, remotes[0], t); err != nil {
		return nil, err
	}
	return remotes, p.applyLevel(ctx, chain, remotes[0], t)
}

// convertAll replaces each of a chain's blobs that is not in the target's format.
func (p *pipeline) convertAll(ctx context.Context, chain cache.RefList, remote *solver.Remote, t *Target) error {
	held, provider := remote.Provider, contentutil.NewMultiProvider(remote.Provider)
	layers, ctx := errgroup.WithContext(ctx)
	for i, desc := range remote.Descriptors {
		if t.format.layout == sharedFrames && !needsIndex(desc) {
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
