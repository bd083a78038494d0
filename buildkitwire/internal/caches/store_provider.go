package caches

import (
	"context"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/util/estargz"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/origin"
)

// StoreProvider is how BuildKit reads a cache outside a registry. Its own providers
// lack SnapshotLabels, and the local one has every layer extracted at the hit.
type StoreProvider struct{ *origin.Store }

var _ compat.HintingProvider = StoreProvider{}

// ReaderAt costs one request for a blob that is read through, in pieces of any size.
func (p StoreProvider) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	if err := desc.Digest.Validate(); err != nil {
		return nil, err
	}
	return fetch.NewBuffered(ctx, p.Source(desc.Digest), desc.Size), nil
}

// SnapshotLabels tells our snapshotter which blob a layer is.
func (StoreProvider) SnapshotLabels(chain []ocispec.Descriptor, i int) map[string]string {
	return estargz.SnapshotLabels("", chain, i)
}
