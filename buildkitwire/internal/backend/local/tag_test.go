package local

import (
	"testing"

	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
)

// The annotation must never change, because existing caches contain it.
func TestVersion1OfTheTag(t *testing.T) {
	layout, err := backend.ParseLayout(nil)
	require.NoError(t, err)
	listing := backend.Listing{Config: cachetypes.CacheConfig{Layers: make([]cachetypes.CacheLayer, 1)}, Blobs: v1.DescriptorProvider{}, IsChunked: true}
	written, err := directory{layout: layout, tag: tagOf(nil)}.Encode(t.Context(), listing)
	require.NoError(t, err)
	require.Contains(t, string(written.Manifest.Text), `"annotations":{"io.github.lazylayer.tag-v1":"latest"}`)
}
