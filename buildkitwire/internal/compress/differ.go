package compress

// Only BuildKit can attach a blob to a record, and it attaches only a blob that a differ has just returned. So we
// make BuildKit's overlay differ fail. BuildKit then falls back to the worker's differ, which is ours and returns the
// blob that a job has made. See compat's TestAssumeTheWorkersDifferCanSupplyARecordsBlob.

import (
	"context"
	"errors"
	"io"
	"maps"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/compression"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// supply holds the finished blobs of some records, and the format in which to compress any other record.
type supply struct {
	compression.Type
	byRecord map[string]ocispec.Descriptor
	format   format
}

type supplyKey struct{}

func (supply) NeedsComputeDiffBySelf(compression.Config) bool { return false }

func (supply) Compress(context.Context, compression.Config) (compression.Compressor, compression.Finalizer) {
	return func(io.Writer, string) (io.WriteCloser, error) { return nil, errors.New("the blob is supplied") }, nil
}

// quiet discards BuildKit's warning that its overlay differ has failed.
var quiet = logrus.NewEntry(&logrus.Logger{Out: io.Discard, Level: logrus.PanicLevel})

// answer has BuildKit attach the blobs to their records, and answer the request.
func (s supply) answer(ctx context.Context, request compat.BlobsRequest) ([]*solver.Remote, error) {
	if len(s.byRecord) > 0 {
		ctx, request.Compression.Type = bklog.WithLogger(context.WithValue(ctx, supplyKey{}, s), quiet), s
	}
	return request.Stock(ctx)
}

// Differ returns the differ to use instead of the worker's own.
func Differ(stock diff.Comparer, store content.IngestManager) diff.Comparer {
	return differ{stock, store}
}

type differ struct {
	stock diff.Comparer
	store content.IngestManager
}

func (d differ) Compare(ctx context.Context, lower, upper []mount.Mount, options ...diff.Opt) (ocispec.Descriptor, error) {
	var asked diff.Config
	for _, option := range options {
		if err := option(&asked); err != nil {
			return ocispec.Descriptor{}, err
		}
	}
	s, ok := ctx.Value(supplyKey{}).(supply)
	if !ok || asked.MediaType != s.format.mediaType() {
		return d.stock.Compare(ctx, lower, upper, options...)
	}
	_ = d.store.Abort(ctx, asked.Reference) // remove any partial write of the overlay differ
	if desc, ok := s.byRecord[asked.Reference]; ok {
		desc.Annotations = maps.Clone(desc.Annotations)
		return desc, nil
	}
	compressor, finalize := s.format.compressor()
	desc, err := d.stock.Compare(ctx, lower, upper, append(options, diff.WithCompressor(compressor))...)
	if err == nil {
		desc.Annotations, err = finalize(ctx, nil)
	}
	return desc, err
}
