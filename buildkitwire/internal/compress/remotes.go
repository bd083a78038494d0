package compress

import (
	"context"
	"crypto/sha256"
	"maps"
	"os"
	"runtime"
	"slices"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/moby/buildkit/cache"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/origin"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Layers is what a lazy worker has that saves work.
type Layers interface {
	// StreamedLayer finds a blob whose verified tar is on disk.
	StreamedLayer(blob digest.Digest) (layer.Layer, bool)
	// StoredFrames is an index.StoredFrames on the chunk cache.
	StoredFrames(ctx context.Context, sums [][sha256.Size]byte) [][]byte
}

// Converter answers for a ref's blobs, and makes those that are to be zstd:chunked.
type Converter struct {
	Store   content.Store
	Leases  leases.Manager
	Records cache.Manager
	Catalog *origin.Catalog
	Builds  *builds.Tracker
	// WorkerDir holds the store.
	WorkerDir string
	// IsOverlay is set if snapshots are overlayfs directories, and the worker has our [Differ].
	IsOverlay bool
	// Layers is nil if layers cannot be lazy.
	Layers Layers

	pipelines syncmap.Map[*builds.Build, *pipeline]
	mu        sync.Mutex
	jobs      map[jobKey]*job
}

// GetRemotes stands in for the ref's own method. It never has BuildKit force zstd:chunked:
// that costs several commits for every layer of every record, even when all are right already.
func (c *Converter) GetRemotes(ctx context.Context, ref cache.ImmutableRef, create bool, config cacheconfig.RefConfig, all bool, group session.Group) (_ []*solver.Remote, err error) {
	if ref == nil {
		return nil, nil
	}
	wanted, isChunked := config.Compression.Type.(compressionType)
	if !isChunked {
		if config.Compression.Force {
			if config.Compression.Type, err = c.prepareKeptLayers(ctx, ref, config.Compression.Type); err != nil {
				return nil, err
			}
		}
		return compat.WithLazyBlobs(ref.GetRemotes(ctx, create, config, all, group))
	}
	p, ok := c.pipelines.Load(builds.Exporting(ctx))
	if !ok {
		p = c.newPipeline(ctx)
		defer p.end()
	}
	chain := ref.LayerChain()
	defer chain.Release(context.WithoutCancel(ctx)) //nolint:errcheck // only clones
	config.Compression.Force = false
	making := ctx
	if create {
		if err := ref.Finalize(ctx); err != nil {
			return nil, err
		}
		if made := p.prepareAll(ctx, chain, wanted.target); len(made) > 0 {
			supplied := supply{wanted, made, wanted.target.format}
			making, config.Compression.Type = supplied.in(ctx), supplied
		}
	}
	remotes, err := ref.GetRemotes(making, create, config, false, group)
	if err != nil {
		return nil, err
	}
	return remotes, p.convertAll(ctx, chain, remotes[0], wanted.target)
}

// prepareAll returns the blobs for those records that have none yet.
func (p *pipeline) prepareAll(ctx context.Context, chain cache.RefList, t *target) map[string]ocispec.Descriptor {
	var mu sync.Mutex
	made := map[string]ocispec.Descriptor{}
	var layers errgroup.Group
	layers.SetLimit(parallelLayers())
	if isForWindows(chain) {
		return nil
	}
	for _, record := range slices.Backward(chain) { // a step's own layer takes longest for its size
		if _, isStreamed := p.streamedLayer(compat.BlobOf(record)); !isStreamed && !p.canDiff(record) {
			continue
		}
		layers.Go(func() error {
			if desc, ok := p.prepare(ctx, record, t.format, true, t); ok {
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

// parallelLayers is few, since one layer can use every core, and each has buffers of its own.
func parallelLayers() int { return runtime.GOMAXPROCS(0) + 1 }

// canDiff reports whether a record lacks a blob, and one can be made of its directory.
func (c *Converter) canDiff(record cache.ImmutableRef) bool {
	_, isLayer := compat.ParentOf(record)
	// With that variable, BuildKit would fail where its overlay differ gives up.
	return compat.BlobOf(record) == "" && isLayer && c.IsOverlay && os.Getenv("BUILDKIT_DEBUG_FORCE_OVERLAY_DIFF") == ""
}

// isForWindows reports whether BuildKit writes a chain's tars in a way of its own.
func isForWindows(chain cache.RefList) bool {
	return slices.ContainsFunc(chain, func(record cache.ImmutableRef) bool { return record.GetLayerType() == "windows" })
}

func (c *Converter) streamedLayer(blob digest.Digest) (layer.Layer, bool) {
	if c.Layers == nil {
		return layer.Layer{}, false
	}
	return c.Layers.StreamedLayer(blob)
}

// prepare compresses a step's layer, and then returns its blob, or converts one that is stored. It
// downloads nothing. What fails here is left to BuildKit's differ, or to convertAll.
func (p *pipeline) prepare(ctx context.Context, record cache.ImmutableRef, f format, isUrgent bool, targets ...*target) (_ ocispec.Descriptor, isOwn bool) {
	if p.canDiff(record) {
		desc, err := p.compressAs(ctx, record.ID(), p.changesOf(record, p.sessions()), f, isUrgent, targets)
		return desc, err == nil
	}
	stored, err := p.Store.Info(ctx, compat.BlobOf(record))
	own := compat.DescriptorOf(stored)
	if _, hasVariant := p.variantOf(ctx, own.Digest, f); err != nil || hasVariant || p.Catalog.IsChunked(own) {
		return ocispec.Descriptor{}, false
	}
	if l, isStreamed := p.streamedLayer(own.Digest); isStreamed {
		if _, isImported := p.importedCopy(l, f); !isImported {
			_, _ = p.compressAs(ctx, own.Digest.String(), tarOf(l), f, isUrgent, targets)
		}
	} else if needsIndex(own) && p.started(record.ID(), f) == nil {
		_, _ = p.compressAs(ctx, own.Digest.String(), p.decompressed(own), f, isUrgent, targets)
	}
	return ocispec.Descriptor{}, false
}

func (p *pipeline) sessions() session.Group {
	if p.build == nil {
		return nil
	}
	return session.NewGroup(p.build.Session())
}

// compressAs takes a blob of an image's layout for a cache too, if the build is making one.
func (p *pipeline) compressAs(ctx context.Context, name string, source tarSource, f format, isUrgent bool, targets []*target) (ocispec.Descriptor, error) {
	if j := p.started(name, f); j != nil {
		f = j.format
	}
	j := p.jobFor(name, f, targets...)
	if isUrgent {
		j.isUrgent.Store(true)
	}
	return p.run(ctx, j, source)
}

// started returns a job that the build has for a source, and whose layout will do, or nil.
func (p *pipeline) started(name string, f format) *job {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, sharesFrames := range []bool{false, f.sharesFrames} {
		if j := p.jobs[jobKey{name, sharesFrames}]; j != nil && !j.hasFailed() {
			return j
		}
	}
	return nil
}

// convertAll replaces those of a chain's blobs that lack the target's format.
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
				// A hit's step keeps this time in the image's history.
				if created, ok := desc.Annotations[compat.CreatedAtAnnotation]; ok {
					converted.Annotations = maps.Clone(converted.Annotations)
					converted.Annotations[compat.CreatedAtAnnotation] = created
				}
				remote.Descriptors[i] = converted
				provider.Add(converted.Digest, from)
			}
			return err
		})
	}
	err := layers.Wait()
	remote.Provider = convertedProvider{provider, held}
	return err
}

// convertedProvider keeps the method with which an exporter downloads all blobs at once.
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
