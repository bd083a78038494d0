package blobs

import (
	"context"
	"io"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// markError wraps err as a [layer.Error] of the blob's source. It leaves unchanged io.EOF, an error after the
// caller has cancelled, and an error that already holds a layer.Error.
func markError(ctx context.Context, blob digest.Digest, err error) error {
	isCleanEnd := err == io.EOF //nolint:errorlint // only the bare one is
	if err == nil || isCleanEnd || ctx.Err() != nil || layer.ErrorIn(err) != nil {
		return err
	}
	return layer.SourceError(blob, err)
}

// markedProvider wraps a provider's errors in [layer.Error].
type markedProvider struct{ provider content.Provider }

func (p markedProvider) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	blob, err := p.provider.ReaderAt(ctx, desc)
	if err != nil {
		return nil, markError(ctx, desc.Digest, err)
	}
	return markedReaderAt{blob, ctx, desc.Digest}, nil
}

type markedReaderAt struct {
	content.ReaderAt
	ctx  context.Context
	blob digest.Digest
}

func (r markedReaderAt) ReadAt(dest []byte, offset int64) (int, error) {
	n, err := r.ReaderAt.ReadAt(dest, offset)
	return n, markError(r.ctx, r.blob, err)
}
