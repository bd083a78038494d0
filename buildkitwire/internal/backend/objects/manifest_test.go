package objects

import (
	"strings"
	"testing"

	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

const (
	blob      = "sha256:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"
	tocDigest = "sha256:bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"
	// version1 must never change, because existing caches contain it.
	version1 = `{"layers":[{"blob":"` + blob + `","parent":-1,"annotations":{"mediaType":"application/vnd.oci.image.layer.v1.tar+zstd",` +
		`"diffID":"sha256:cccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc","size":1000,"createdAt":"2026-01-02T03:04:05Z"}}],` +
		`"records":[{"layers":[{"layer":0,"createdAt":"2026-01-02T03:04:05Z"}],"digest":"sha256:dddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddd"}],` +
		`"lazylayer-v1":{"` + blob + `":{"tocDigest":"` + tocDigest + `","tailSize":200,"profile":"v1:YmAEBAAA//8"}}}`
)

func TestVersion1Manifest(t *testing.T) {
	manifest, err := ParseManifest([]byte(version1))
	require.NoError(t, err)
	layer := manifest.Snapshot().Blobs[blob]
	ref, _ := chunked.RefOf(layer)
	require.Equal(t, index.Ref{TOCDigest: tocDigest, BlobSize: 1000, TailSize: 200}, ref)
	require.EqualValues(t, "v1:YmAEBAAA//8", chunked.ProfileOf(layer))

	listing := backend.Listing{Config: manifest.CacheConfig, Blobs: v1.DescriptorProvider{blob: {Descriptor: layer}}}
	listing.Config.Layers[0].Annotations = nil
	written, err := Encode(listing)
	require.NoError(t, err)
	require.JSONEq(t, version1, string(written.Manifest.Text))
}

func TestIndexesThatCannotBeReadCostOnlyLaziness(t *testing.T) {
	manifest, err := ParseManifest([]byte(strings.Replace(version1, `"tailSize":200`, `"tailSize":"long"`, 1)))
	require.NoError(t, err)
	require.False(t, chunked.Is(manifest.Snapshot().Blobs[blob]))
}

func TestAManifestCannotNameAnotherObject(t *testing.T) {
	manifest, err := ParseManifest([]byte(strings.Replace(version1, blob, "../manifests/other", 1)))
	require.NoError(t, err)
	_, err = importer{}.chainsOf(manifest)
	require.ErrorContains(t, err, `lists layer "../manifests/other"`)
}
