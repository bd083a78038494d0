package caches

import (
	"context"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/util/estargz"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// StoreProvider lets BuildKit read the blobs of a cache that is not in a registry. BuildKit's own providers lack
// SnapshotLabels, and its provider for a type=local cache causes every layer to be extracted at the hit.
type StoreProvider struct {
	Blobs    *blobs.Reader
	Location *locations.Location
}

var _ compat.HintingProvider = StoreProvider{}

// ReaderAt implements content.Provider.
func (p StoreProvider) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	return p.Blobs.CopyAt(desc, p.Location).ReaderAt(ctx, desc)
}

// SnapshotLabels tells our snapshotter which blob a layer is.
func (StoreProvider) SnapshotLabels(chain []ocispec.Descriptor, i int) map[string]string {
	return estargz.SnapshotLabels("", chain, i)
}
