package exporter

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/content"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

// madeBlob provides a blob that this daemon has just made, and that therefore matches its digest.
type madeBlob struct{ data io.ReaderAt }

func (madeBlob) Info(_ context.Context, blob digest.Digest) (content.Info, error) {
	return content.Info{Digest: blob}, nil
}

func (b madeBlob) ReaderAt(_ context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	return madeReader{io.NewSectionReader(b.data, 0, desc.Size)}, nil
}

type madeReader struct{ *io.SectionReader }

func (madeReader) Close() error { return nil }

// opener opens the blobs that an export uploads.
type opener struct {
	isStored   func(context.Context, digest.Digest) bool
	scratchDir string
}

// open opens a blob. With verify, it first downloads a blob from elsewhere to a file, and compares it with its digest.
func (o opener) open(ctx context.Context, blob v1.DescriptorProviderPair, verify bool) (*source, error) {
	desc := blob.Descriptor
	data, err := blob.ReaderAt(ctx, desc)
	if err != nil {
		return nil, err
	}
	if _, isMade := blob.Provider.(madeBlob); isMade || !verify || o.isStored(ctx, desc.Digest) {
		return &source{data: data}, nil
	}
	defer data.Close()
	file, err := scratch.File(o.scratchDir)
	if err != nil {
		return nil, err
	}
	verifier := desc.Digest.Verifier()
	_, err = io.CopyBuffer(io.MultiWriter(file, verifier), io.NewSectionReader(data, 0, desc.Size), make([]byte, 1<<20))
	if err == nil && !verifier.Verified() {
		err = errors.New("it does not match its digest")
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("fetching it for the export: %w", err), file.Close())
	}
	return &source{data: file}, nil
}

// source is an open blob. It keeps its own failure apart from the store's, because a read has already had its retries.
type source struct {
	data interface {
		io.ReaderAt
		io.Closer
	}
	failure atomic.Pointer[error]
}

func (s *source) ReadAt(dest []byte, offset int64) (int, error) {
	if failure := s.failure.Load(); failure != nil {
		return 0, ranges.Refusal(*failure)
	}
	n, err := s.data.ReadAt(dest, offset)
	if n == len(dest) {
		return n, nil
	}
	s.failure.Store(&err)
	return n, ranges.Refusal(err)
}

// close returns the error of the first read that failed.
func (s *source) close() error {
	_ = s.data.Close() // nothing was written
	if failure := s.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}
