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
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	// MaxCacheDocumentSize is BuildKit's limit for a cache's manifest and config.
	MaxCacheDocumentSize = 1 << 20
	// CreatedAtAnnotation sets the creation time of an imported layer's record.
	CreatedAtAnnotation = "buildkit/createdat"
	// SourceRefAnnotation names the image or the cache that a descriptor is from. A push can mount a lazy blob from there.
	SourceRefAnnotation = "containerd.io/distribution.source.ref"
)

// Worker has the optional method through which BuildKit asks for a ref's blobs. A wrapper
// that embeds only worker.Worker hides it.
type Worker interface {
	worker.Worker
	GetRemotes(_ context.Context, _ cache.ImmutableRef, create bool, _ cacheconfig.RefConfig, all bool, _ session.Group) (
		[]*solver.Remote, error)
}

// BlobsRequest is BuildKit's request for the blobs of a ref's layers.
type BlobsRequest struct {
	Ref cache.ImmutableRef
	cacheconfig.RefConfig
	// Create makes the blobs that do not exist yet. All asks for each combination of the layers' compressions too.
	Create, All bool
	Sessions    session.Group
}

// Stock has BuildKit answer the request.
func (r BlobsRequest) Stock(ctx context.Context) ([]*solver.Remote, error) {
	return r.Ref.GetRemotes(ctx, r.Create, r.RefConfig, r.All, r.Sessions)
}

// Unforced returns a request that converts no layer.
func (r BlobsRequest) Unforced() BlobsRequest {
	r.Compression.Force = false
	return r
}

// With returns a request for a single chain with another compression.
func (r BlobsRequest) With(config compression.Config) BlobsRequest {
	r.Compression, r.All = config, false
	return r
}

// HintingProvider has the optional method that BuildKit needs to send [Hints] with an imported cache's offers.
type HintingProvider interface {
	content.Provider
	SnapshotLabels(chain []ocispec.Descriptor, i int) map[string]string
}

// InlineExporter has the method by which BuildKit recognizes an inline cache. The method accepts the image's layers as
// blob digests or as diff IDs.
type InlineExporter interface {
	remotecache.Exporter
	ExportForLayers(ctx context.Context, layers []digest.Digest) ([]byte, error)
}

// RootRecordDigest returns the digest under which a cache stores a key without inputs. BuildKit exports and imports
// such a record like any other, even if no step asks for it.
func RootRecordDigest(key digest.Digest) digest.Digest { return digest.FromString(key.String() + "@0") }

// CanWrapOp reports whether a step's op may be replaced by a wrapper. Only file operations may, because BuildKit's
// provenance code uses type assertions on the other ops.
func CanWrapOp(v solver.Vertex) bool {
	definition, _ := v.Sys().(*pb.Op)
	return definition.GetFile() != nil
}

// WithLazyBlobs lets the variants after the first remote read the first remote's blobs. BuildKit looks for a variant's
// blobs only in its content store, and drops the step from a cache if one of them is lazy.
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

// RefOfResult returns the record of a step's result, or nil for scratch.
func RefOfResult(result solver.Result) cache.ImmutableRef {
	if ref, ok := result.Sys().(*worker.WorkerRef); ok {
		return ref.ImmutableRef
	}
	return nil
}

// WithRef returns a step's input with another ref.
func WithRef(input solver.Result, ref cache.ImmutableRef) solver.Result {
	return worker.NewWorkerRefResult(ref, input.Sys().(*worker.WorkerRef).Worker)
}

// ReleaseFailedStep releases the refs that an op's error holds for debugging. Call it for an error that is not returned
// to the solver.
func ReleaseFailedStep(err error) {
	if failed, ok := errors.AsType[*errdefs.ExecError](err); ok {
		_ = failed.Release()
	}
}
