package registrycache

import (
	"context"
	"maps"
	"slices"

	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/registry"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/index"
)

// ResolveExporter is a remotecache.ResolveCacheExporterFunc.
func (b *Backend) ResolveExporter(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Exporter, error) {
	if attrs["compression"] != chunked.Name {
		return registry.ResolveCacheExporterFunc(b.Sessions, b.Registries.Hosts())(ctx, group, attrs)
	}
	config, err := chunked.ParseAttributes(attrs)
	if err != nil {
		return nil, err
	}
	destination, err := b.newUpload(ctx, group, attrs)
	if err != nil {
		return nil, err
	}
	return &exporter{backend: b, compression: config, upload: destination, chains: v1.NewCacheChains()}, nil
}

type exporter struct {
	backend     *Backend
	compression compression.Config
	upload      *upload
	chains      *v1.CacheChains
	remotes     []*solver.Remote // our copies, which chains points to
}

func (*exporter) Name() string { return "exporting cache to registry" }

func (e *exporter) Config() remotecache.Config { return remotecache.Config{Compression: e.compression} }

func (e *exporter) Add(key digest.Digest, deps [][]solver.CacheLink, results []solver.CacheExportResult) (solver.CacheExporterRecord, bool, error) {
	results = slices.Clone(results)
	for i, result := range results {
		if result.Result != nil {
			results[i].Result = &solver.Remote{Descriptors: slices.Clone(result.Result.Descriptors), Provider: result.Result.Provider}
			e.remotes = append(e.remotes, results[i].Result)
		}
	}
	return e.chains.Add(key, deps, results)
}

func (e *exporter) Finalize(ctx context.Context) (map[string]string, error) {
	e.preferIndexedBlobs(ctx)
	config, layers, err := e.chains.Marshal(ctx)
	if err != nil {
		return nil, err
	}
	if len(config.Layers) == 0 {
		return nil, progress.OneOff(ctx, "no layers to export")(nil)
	}
	for blob, layer := range layers {
		layer.Descriptor = e.withTailSize(ctx, layer.Descriptor)
		layers[blob] = layer
	}
	e.addProfiles(ctx, config, layers)
	return e.upload.send(ctx, config, layers)
}

// preferIndexedBlobs swaps plain layers for the indexed form of the same tar.
// BuildKit goes by media type when it passes imported results on, and so takes
// plain zstd for zstd:chunked.
func (e *exporter) preferIndexedBlobs(ctx context.Context) {
	byDiffID := map[string]v1.DescriptorProviderPair{}
	for _, remote := range e.remotes {
		for _, desc := range remote.Descriptors {
			if _, indexed := chunked.RefOf(desc); indexed && e.isLocal(ctx, desc) {
				byDiffID[desc.Annotations[labels.LabelUncompressed]] = v1.DescriptorProviderPair{Descriptor: desc, Provider: remote.Provider}
			}
		}
	}
	for _, remote := range e.remotes {
		provider := contentutil.NewMultiProvider(remote.Provider)
		for i, desc := range remote.Descriptors {
			better, found := byDiffID[desc.Annotations[labels.LabelUncompressed]]
			if _, indexed := chunked.RefOf(desc); found && !indexed {
				remote.Descriptors[i], remote.Provider = better.Descriptor, provider
				provider.Add(better.Descriptor.Digest, better)
			}
		}
	}
}

// isLocal reports whether the blob was compressed here. Only then is its diff
// ID more than a claim.
func (e *exporter) isLocal(ctx context.Context, desc ocispec.Descriptor) bool {
	info, err := e.backend.Store.Info(ctx, desc.Digest)
	return err == nil && info.Labels[labels.LabelUncompressed] != "" &&
		info.Labels[labels.LabelUncompressed] == desc.Annotations[labels.LabelUncompressed]
}

// withTailSize puts back the annotation that BuildKit does not store.
func (e *exporter) withTailSize(ctx context.Context, desc ocispec.Descriptor) ocispec.Descriptor {
	ref, indexed := chunked.RefOf(desc)
	if !indexed {
		return desc
	}
	if imported, ok := e.backend.Catalog.Describe(desc.Digest); ok && imported.Index.TailSize > 0 {
		ref.TailSize = imported.Index.TailSize
	} else if blob, err := e.backend.Store.ReaderAt(ctx, desc); err == nil {
		defer blob.Close()
		if claimed, err := index.Describe(blob, desc.Size); err == nil {
			ref.TailSize = claimed.TailSize
		}
	}
	desc.Annotations = maps.Clone(desc.Annotations)
	maps.Copy(desc.Annotations, chunked.Annotations(ref))
	return desc
}
