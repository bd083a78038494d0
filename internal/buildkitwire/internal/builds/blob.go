package builds

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// errGone has the text that pipelines retry on. It is documented, and must never change.
var errGone = errors.New("lazylayer: a cached layer is no longer available; run the build again")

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

// MarkGone wraps errGone around an error that names a running build's layer, if that
// cannot be had any more. Steps, BuildKit's downloads and each exporter fail in words of their own.
func (t *Tracker) MarkGone(ctx context.Context, err error) error {
	text := err.Error()
	if strings.Contains(text, errGone.Error()) {
		return err
	}
	for _, b := range t.all() {
		for _, layer := range b.Layers() {
			if strings.Contains(text, layer.Digest.String()) && !layer.isThere(ctx) && ctx.Err() == nil {
				return fmt.Errorf("%w: %w", errGone, err)
			}
		}
	}
	return err
}
