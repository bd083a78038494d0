package chunked

import (
	"context"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/plugins/content/local"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// converting marks the context in which BuildKit makes a ref's zstd:chunked blobs.
type converting struct{}

// WithTars spares a conversion from decompressing a blob whose tar is on disk, by
// handing it that tar. In that context, all who read a blob go by its first bytes
// to tell its compression. tarOf returns the path of a verified tar, or "".
func WithTars(store content.Store, tarOf func(blob digest.Digest) string) content.Store {
	return tarStore{store, tarOf}
}

type tarStore struct {
	content.Store
	tarOf func(digest.Digest) string
}

func (s tarStore) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	if ctx.Value(converting{}) != nil {
		if tar, err := local.OpenReader(s.tarOf(desc.Digest)); err == nil {
			return tar, nil
		}
	}
	return s.Store.ReaderAt(ctx, desc)
}
