package outputs

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"

	"github.com/moby/buildkit/cache"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/exporter"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// output is one image output of one build.
type output struct {
	exporter.ExporterInstance
	*Outputs
	name  string
	attrs map[string]string
	build *builds.Build
	// isDocker is set if it has Docker's media types.
	isDocker bool
	// hasEpoch is set if it has a SOURCE_DATE_EPOCH.
	hasEpoch bool
	warnOnce sync.Once
	shipped  syncmap.Map[digest.Digest, struct{}]

	gzip       *compress.Target                 // nil unless the output is gzip
	isParallel syncmap.Map[digest.Digest, bool] // by gzip blob
	chunked    *compression.Config              // nil unless the output is zstd:chunked
	forStargz  bool
	announced  syncmap.Map[digest.Digest, map[string]string] // cached, since BuildKit asks for the layers twice
}

func (o *output) Attrs() map[string]string { return o.attrs }

// Config returns the compression from which an inline cache determines the image's blobs.
func (o *output) Config() *exporter.Config {
	config := o.ExporterInstance.Config().Compression()
	if o.chunked != nil {
		config = *o.chunked
	}
	config.Type = compress.ByPosition{Type: config.Type}
	return exporter.NewConfigWithCompression(config)
}

func (o *output) Export(ctx context.Context, source *exporter.Source, build exporter.ExportBuildInfo) (
	map[string]string, exporter.FinalizeFunc, exporter.DescriptorReference, error,
) {
	if err := o.confirm(ctx, source); err != nil {
		return nil, nil, nil, err
	}
	o.build.IsShipping.Store(true)
	source = source.Clone()
	o.isDocker, o.hasEpoch = o.hasDockerTypes(source, build), o.findEpoch(source.Metadata)
	NoteEpoch(o.build, source.Metadata)
	if source.Ref != nil {
		source.Ref = outputRef{source.Ref, o}
	}
	for platform, ref := range source.Refs {
		if ref != nil {
			source.Refs[platform] = outputRef{ref, o}
		}
	}
	response, push, image, err := o.ExporterInstance.Export(ctx, source, build)
	return response, o.afterEarlyUploads(push), image, err
}

type outputRef struct {
	cache.ImmutableRef
	output *output
}

func (r outputRef) GetRemotes(ctx context.Context, create bool, config cacheconfig.RefConfig, _ bool, group session.Group) (
	remotes []*solver.Remote, err error,
) {
	o, request := r.output, compat.BlobsRequest{Ref: r.ImmutableRef, RefConfig: config, Create: create, Sessions: group}
	if o.gzip != nil && create {
		if err := o.gzip.MakeBlobs(ctx, request); err != nil {
			return nil, err
		}
	}
	switch {
	case o.chunked != nil:
		remotes, err = o.Converter.GetRemotes(ctx, request.With(*o.chunked))
	case o.hasEpoch || o.asksForStocksBytes():
		remotes, err = o.reproducibleRemotes(ctx, request)
	default:
		remotes, err = o.shippedRemotes(ctx, request)
	}
	if err != nil {
		return nil, err
	}
	o.noteShipped(remotes[0])
	return remotes, o.annotate(ctx, remotes[0])
}

// annotate gives each layer the index annotations that the image must have.
func (o *output) annotate(ctx context.Context, remote *solver.Remote) error {
	const parallelLayers = 4
	layers, ctx := errgroup.WithContext(ctx)
	layers.SetLimit(parallelLayers)
	remote.Descriptors = slices.Clone(remote.Descriptors)
	base := o.build.BaseLayers(remote.Descriptors)
	for i, desc := range remote.Descriptors {
		if o.chunked != nil {
			o.build.ForImages.Store(manifests.DiffID(desc), desc)
		} else if chunked.Is(desc) && base[i].Digest != desc.Digest {
			remote.Descriptors[i] = chunked.Announce(desc, nil) // hide the index, so that clients see plain zstd
			continue
		}
		layers.Go(func() error {
			annotations, err := o.annotationsFor(ctx, remote, desc)
			if err != nil {
				return fmt.Errorf("layer %s: %w", desc.Digest, err)
			}
			if annotations != nil {
				remote.Descriptors[i] = chunked.Announce(desc, maps.Clone(annotations))
			}
			return nil
		})
	}
	return layers.Wait()
}

// LayerChain returns the layers in which BuildKit looks up an SBOM's files.
func (r outputRef) LayerChain() cache.RefList {
	chain := r.ImmutableRef.LayerChain()
	for i, record := range chain {
		chain[i] = listedRef{record, r.output.Locations, r.output.Downloader}
	}
	return chain
}

type listedRef struct {
	cache.ImmutableRef
	locations  *locations.Table
	downloader blobs.Downloader
}

// FileList downloads a mounted layer's blob before listing its files. Left to itself, BuildKit would also extract the
// layer, and would not find the blob after a restart.
func (r listedRef) FileList(ctx context.Context, group session.Group) ([]string, error) {
	if described, ok := r.locations.Describe(compat.BlobOf(r)); ok && r.locations.Get(described.Blob).IsDeferred {
		if err := r.downloader.Download(ctx, described.Blob, described.Index.BlobSize, io.Discard); err != nil {
			return nil, err
		}
	}
	return r.ImmutableRef.FileList(ctx, group)
}

// annotationsFor returns a layer's index annotations, or nil if the layer keeps the annotations that BuildKit has
// stored. A layer that arrived with podman's annotations keeps them, whatever the output's compression.
func (o *output) annotationsFor(ctx context.Context, remote *solver.Remote, desc ocispec.Descriptor) (map[string]string, error) {
	ref, _ := chunked.RefOf(desc)
	described, _ := o.Locations.Describe(desc.Digest)
	switch known, isKnown := o.announced.Load(desc.Digest); {
	case !chunked.Is(desc):
		return nil, nil
	case o.forStargz:
		return chunked.Annotations(o.Blobs.WithTailSize(ctx, desc.Digest, ref)), nil
	case described.PodmanAnnotations != nil && described.Index.TOCDigest == ref.TOCDigest:
		return described.PodmanAnnotations, nil
	case o.chunked == nil:
		return nil, nil
	case isKnown:
		return known, nil
	}
	ref = o.Blobs.WithTailSize(ctx, desc.Digest, ref)
	annotations, err := chunked.PodmanAnnotations(fetch.ReaderAt(ctx, o.Blobs.Source(desc.Digest)), ref)
	if err != nil { // the location table cannot locate a layer that was never mounted
		blob, openErr := remote.Provider.ReaderAt(ctx, desc)
		if openErr != nil {
			return nil, openErr
		}
		defer blob.Close()
		annotations, err = chunked.PodmanAnnotations(blob, ref)
	}
	if err == nil {
		o.announced.Store(desc.Digest, annotations)
	}
	return annotations, err
}
