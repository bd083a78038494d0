package caches

import (
	"context"
	"maps"
	"slices"

	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/cache/remotecache"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// exporterOf returns an exporter that uses our backend for zstd:chunked, and stock's for other compressions.
func (m *Manager) exporterOf(stock Stock, ours Backend) remotecache.ResolveCacheExporterFunc {
	return func(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Exporter, error) {
		mounts, err := m.Mounts.ParseExport(attrs)
		if err != nil {
			return nil, err
		}
		if attrs["compression"] != compress.Name && (!ours.IsLazy(attrs) || !m.Upgrade.appliesTo(attrs)) {
			writer, err := stock.Export(ctx, group, attrs)
			if err != nil {
				return nil, err
			}
			return plainExporter{m.withMounts(writer, mounts), m}, nil
		}
		config, err := compress.ParseAttributes(attrs)
		if err != nil {
			return nil, err
		}
		asZstd := maps.Clone(attrs)
		asZstd["compression"] = compression.Zstd.String()
		writer, err := ours.Export(ctx, group, asZstd)
		if err != nil {
			return nil, err
		}
		indexes, _ := writer.(IndexWriter)
		sender, _ := writer.(compress.Sender)
		isMax := attrs["mode"] == "max"
		e := &exporter{
			Exporter: m.withMounts(writer, mounts), indexes: indexes, manager: m, steps: newExportedSteps(isMax),
			compression: m.Converter.ForCache(ctx, config, isMax, sender),
		}
		if stocks, ok := replacedGzip(attrs, writer); ok {
			stocks.Type = &compress.GzipWithCopies{Type: stocks.Type, Chunked: e.compression, Offer: e.offerCopies}
			e.compression = stocks
		}
		return e, nil
	}
}

// throughReader returns a copy of results whose lazy blobs are read through our reader, so that an error says which
// blob failed.
func (m *Manager) throughReader(results []solver.CacheExportResult) []solver.CacheExportResult {
	results = slices.Clone(results)
	for i, result := range results {
		if result.Result != nil {
			results[i].Result = m.Downloader.ForExport(result.Result)
		}
	}
	return results
}

// plainExporter reads lazy blobs through our reader, and otherwise leaves the export unchanged.
type plainExporter struct {
	remotecache.Exporter
	manager *Manager
}

func (e plainExporter) Add(key digest.Digest, deps [][]solver.CacheLink, results []solver.CacheExportResult) (solver.CacheExporterRecord, bool, error) {
	return e.Exporter.Add(key, deps, e.manager.throughReader(results))
}

// exporter finalizes the layers' descriptors before the wrapped exporter writes them.
type exporter struct {
	remotecache.Exporter
	indexes     IndexWriter // nil if annotations describe the indexes
	manager     *Manager
	steps       *exportedSteps
	compression compression.Config
	remotes     []*solver.Remote // our copies, which the wrapped exporter also points to

	// These are for an upgraded export that stock would have written as gzip.
	offered syncmap.Map[digest.Digest, *solver.Remote] // the zstd:chunked blobs, by diff ID
	copies  []*solver.Remote                           // those of remotes that are indexed copies
}

func (e *exporter) Config() remotecache.Config { return remotecache.Config{Compression: e.compression} }

func (e *exporter) Add(key digest.Digest, deps [][]solver.CacheLink, results []solver.CacheExportResult) (solver.CacheExporterRecord, bool, error) {
	results = e.manager.throughReader(results)
	e.steps.add(deps, results)
	for _, result := range results {
		if result.Result != nil {
			e.remotes = append(e.remotes, result.Result)
		}
	}
	return e.Exporter.Add(key, deps, results)
}

func (e *exporter) Finalize(ctx context.Context) (map[string]string, error) {
	if err := e.addSecondBlobs(ctx); err != nil {
		return nil, err
	}
	if _, _, err := e.Add(compat.RootRecordDigest(chunkedMarker), nil, nil); err != nil {
		return nil, err
	}
	if err := e.addStepList(ctx); err != nil {
		return nil, err
	}
	layers := e.listLayers(ctx)
	e.addProfiles(layers)
	byBlob := map[digest.Digest]ocispec.Descriptor{}
	for _, layer := range layers {
		byBlob[layer.desc.Digest] = layer.desc
	}
	for _, remote := range e.remotes {
		for i, desc := range remote.Descriptors {
			remote.Descriptors[i] = byBlob[desc.Digest]
		}
	}
	response, err := e.writeWhatFits(ctx)
	if e.indexes != nil && err == nil {
		if err := e.indexes.WriteIndexes(ctx, e.remotes); err != nil {
			Warn(ctx, "the cache is exported without its indexes, so its new layers will be streamed", err)
		}
	}
	return response, err
}

// addSecondBlobs adds the originals of zstd:chunked layers, or the indexed copies of stock's layers.
func (e *exporter) addSecondBlobs(ctx context.Context) error {
	if !compress.IsChunked(e.compression) {
		return e.addIndexedCopies()
	}
	e.preferIndexedBlobs(ctx)
	return e.addOriginals(ctx)
}

// listedLayer is a blob of the cache. The cache lists a blob once for each chain that ends in it.
type listedLayer struct {
	desc   ocispec.Descriptor
	chains map[digest.Digest]bool
}

// listLayers returns each blob of the export once, and restores the annotations that BuildKit does not store.
func (e *exporter) listLayers(ctx context.Context) (layers []listedLayer) {
	positions := map[digest.Digest]int{}
	for _, remote := range e.remotes {
		var chain digest.Digest
		for _, desc := range remote.Descriptors {
			at, seen := positions[desc.Digest]
			if !seen {
				at, layers = len(layers), append(layers, listedLayer{chains: map[digest.Digest]bool{}})
				positions[desc.Digest] = at
			}
			if ref, _ := chunked.RefOf(desc); chunked.Is(desc) && !chunked.Is(layers[at].desc) {
				layers[at].desc = chunked.Announce(desc, chunked.Annotations(e.manager.Blobs.WithTailSize(ctx, desc.Digest, ref)))
			} else if !seen {
				desc.Annotations = maps.Clone(desc.Annotations)
				layers[at].desc = desc
			}
			chain = digest.FromString(chain.String() + desc.Digest.String())
			layers[at].chains[chain] = true
		}
	}
	return layers
}

// preferIndexedBlobs replaces plain layers with the indexed blob of the same tar. BuildKit compares only media types
// when it re-exports imported results, so it mistakes plain zstd for zstd:chunked. The function also prefers the blobs
// of this build's zstd:chunked images, so that later builds need not convert them.
func (e *exporter) preferIndexedBlobs(ctx context.Context) {
	byDiffID, seen := map[digest.Digest]v1.DescriptorProviderPair{}, map[digest.Digest]bool{}
	for _, remote := range e.remotes {
		for _, desc := range remote.Descriptors {
			if !seen[desc.Digest] && chunked.Is(desc) {
				if seen[desc.Digest] = true; !e.isLocal(ctx, desc) {
					continue
				}
				byDiffID[manifests.DiffID(desc)] = v1.DescriptorProviderPair{Descriptor: desc, Provider: remote.Provider}
			}
		}
	}
	for _, remote := range e.remotes {
		provider := contentutil.NewMultiProvider(remote.Provider)
		for i, desc := range remote.Descriptors {
			better, found := byDiffID[manifests.DiffID(desc)]
			found = found && !chunked.Is(desc)
			if ofImage, ok := builds.Exporting(ctx).ForImages.Load(manifests.DiffID(desc)); ok && ofImage.Digest != desc.Digest && e.isLocal(ctx, ofImage) {
				better, found = v1.DescriptorProviderPair{Descriptor: ofImage, Provider: e.manager.Store}, true
			}
			if found {
				remote.Descriptors[i], remote.Provider = better.Descriptor, provider
				provider.Add(better.Descriptor.Digest, better)
			}
		}
	}
}

// isLocal reports whether this daemon compressed the blob. Only then is its diff ID verified rather than claimed.
func (e *exporter) isLocal(ctx context.Context, desc ocispec.Descriptor) bool {
	info, err := e.manager.Store.Info(ctx, desc.Digest)
	proved := digest.Digest(info.Labels[labels.LabelUncompressed])
	return err == nil && proved != "" && proved == manifests.DiffID(desc)
}
