package builds

import (
	"context"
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

// probe asks for the blob's last byte.
func (b Blob) probe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	blob, err := b.Provider.ReaderAt(ctx, b.Descriptor)
	if err != nil {
		return err
	}
	defer blob.Close()
	_, err = io.ReadFull(io.NewSectionReader(blob, max(b.Size-1, 0), 1), make([]byte, 1))
	return err
}

// IsGone reports whether a blob is a layer of a running build, and cannot be had any more.
func (t *Tracker) IsGone(ctx context.Context, blob digest.Digest) bool {
	for _, b := range t.all() {
		if used, ok := b.Find(blob); ok && used.probe(ctx) != nil && ctx.Err() == nil {
			return true
		}
	}
	return false
}
