package s3

import (
	"encoding/json"
	"testing"

	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// This name and text must never change, because existing buckets contain them.
func TestVersion1Indexes(t *testing.T) {
	const tocDigest = "sha256:bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"
	stored := map[string]string{".lazylayer-v1": `{"sha256:aa":{"tocDigest":"` + tocDigest + `","tailSize":200,"profile":"v1:YmAEBAAA//8"}}`}[indexesSuffix]
	var indexes objects.Indexes
	require.NoError(t, json.Unmarshal([]byte(stored), &indexes))
	describe := func(blob digest.Digest) ocispec.Descriptor {
		return indexes.Describe(cachetypes.CacheLayer{Blob: blob, Annotations: &cachetypes.LayerAnnotations{MediaType: ocispec.MediaTypeImageLayerZstd, Size: 1000}})
	}
	ref, _ := chunked.RefOf(describe("sha256:aa"))
	require.Equal(t, index.Ref{TOCDigest: tocDigest, BlobSize: 1000, TailSize: 200}, ref)
	require.EqualValues(t, "v1:YmAEBAAA//8", chunked.ProfileOf(describe("sha256:aa")))
	require.False(t, chunked.Is(describe("sha256:cc")))

	written, err := json.Marshal(indexes)
	require.NoError(t, err)
	require.JSONEq(t, stored, string(written))
}
