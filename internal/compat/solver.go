package compat

import (
	"context"
	"errors"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/llbsolver/errdefs"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	// MaxCacheDocumentSize is BuildKit's limit for a cache's manifest and config.
	MaxCacheDocumentSize = 1 << 20
	// CreatedAtAnnotation gives an imported layer's record its time.
	CreatedAtAnnotation = "buildkit/createdat"
	// SourceRefAnnotation names the image or the cache that a descriptor is from. A push can mount a lazy blob from there.
	SourceRefAnnotation = "containerd.io/distribution.source.ref"
)

// Worker has the optional method through which BuildKit asks for a ref's blobs. A wrapper
// that embeds only worker.Worker hides it.
type Worker interface {
	worker.Worker
	GetRemotes(ctx context.Context, ref cache.ImmutableRef, create bool, config cacheconfig.RefConfig, all bool, group session.Group) ([]*solver.Remote, error)
}

// HintingProvider has the optional method without which the offers of an imported cache carry no [Hints].
type HintingProvider interface {
	content.Provider
	SnapshotLabels(chain []ocispec.Descriptor, i int) map[string]string
}

// InlineExporter has the method by which BuildKit tells an inline cache from the others. It takes
// the image's layers as blobs or as diff IDs.
type InlineExporter interface {
	remotecache.Exporter
	ExportForLayers(ctx context.Context, layers []digest.Digest) ([]byte, error)
}

// RootRecordDigest is what a cache stores for a key without inputs. Such a record is
// written and read like any other, though no step asks for it.
func RootRecordDigest(key digest.Digest) digest.Digest { return digest.FromString(key.String() + "@0") }

// ImageLayerHandler returns what an image's cache key came with for one of its layers, or nil.
// The handler's annotations have the diff ID.
func ImageLayerHandler(options solver.CacheOpts, blob digest.Digest) *cache.DescHandler {
	handler, _ := options[cache.DescHandlerKey(blob)].(*cache.DescHandler)
	return handler
}

// CanWrapOp reports whether a step's op may be replaced by a wrapper. Provenance asserts the types of the others.
func CanWrapOp(v solver.Vertex) bool {
	definition, _ := v.Sys().(*pb.Op)
	return definition.GetFile() != nil
}

// WithLazyBlobs mends the variants that follow the first remote. BuildKit looks for
// their blobs in its store alone, and drops the step from a cache if one is lazy.
func WithLazyBlobs(remotes []*solver.Remote, err error) ([]*solver.Remote, error) {
	for i := 1; i < len(remotes); i++ {
		provider := contentutil.NewMultiProvider(remotes[i].Provider)
		for _, desc := range remotes[0].Descriptors {
			provider.Add(desc.Digest, remotes[0].Provider)
		}
		remotes[i].Provider = provider
	}
	return remotes, err
}

// ReleaseFailedStep lets go of the refs that an op's error holds for debugging. It is for an error that the solver will not see.
func ReleaseFailedStep(err error) {
	if failed, ok := errors.AsType[*errdefs.ExecError](err); ok {
		_ = failed.Release()
	}
}
