package caches

import (
	"context"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/util/estargz"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/origin"
)

// StoreProvider is how BuildKit reads a cache outside a registry. Its own providers
// lack SnapshotLabels, and the local one has every layer extracted at the hit.
type StoreProvider struct {
	Catalog  *origin.Catalog
	Location *origin.Location
}

var _ compat.HintingProvider = StoreProvider{}

// ReaderAt implements content.Provider.
func (p StoreProvider) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	return p.Catalog.CopyAt(desc, p.Location).ReaderAt(ctx, desc)
}

// SnapshotLabels tells our snapshotter which blob a layer is.
func (StoreProvider) SnapshotLabels(chain []ocispec.Descriptor, i int) map[string]string {
	return estargz.SnapshotLabels("", chain, i)
}
