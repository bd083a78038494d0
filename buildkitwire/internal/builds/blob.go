package builds

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Blob is a layer, and where its build can get it.
type Blob struct {
	ocispec.Descriptor
	Provider content.Provider
}

// ReaderAt and Info make a Blob the provider that BuildKit's exporters want.
func (b Blob) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	return b.Provider.ReaderAt(ctx, desc)
}

// Info makes no request.
func (b Blob) Info(context.Context, digest.Digest) (content.Info, error) {
	return content.Info{Digest: b.Digest, Size: b.Size}, nil
}

// isThere asks for the blob's last byte.
func (b Blob) isThere(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	blob, err := b.Provider.ReaderAt(ctx, b.Descriptor)
	if err != nil {
		return false
	}
	defer blob.Close()
	n, err := blob.ReadAt(make([]byte, 1), max(b.Size-1, 0))
	return n == 1 && (err == nil || errors.Is(err, io.EOF))
}

// IsGone reports whether a blob is a layer of a running build, and cannot be had any more.
func (t *Tracker) IsGone(ctx context.Context, blob digest.Digest) bool {
	for _, b := range t.all() {
		if used, ok := b.Find(blob); ok && !used.isThere(ctx) && ctx.Err() == nil {
			return true
		}
	}
	return false
}
