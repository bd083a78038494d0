package importer

import (
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/labels"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
)

// This is version 1, as released. Never change it.
const frozenOriginals = `{
	"layers": [{"blob": "sha256:bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb", "parent": -1}],
	"records": [
		{"digest": "sha256:c6884bfcc5f984da8c9edc54fa8387e15902896f4576e54fd8d42cb3ce953572"},
		{"digest": "sha256:fea44a5864a3f9eb341699e3d268c48f06fa13be5e25df7080d370868789a5ce", "layers": [{"layer": 0}]}
	]
}`

func TestFrozenOriginalsAreFound(t *testing.T) {
	const blob, diffID digest.Digest = "sha256:bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb",
		"sha256:dddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddd"
	desc := ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerGzip, Digest: blob, Size: 1, Annotations: map[string]string{labels.LabelUncompressed: diffID.String()}}
	cache := frozenCache(t, frozenOriginals, desc)

	require.True(t, cache.IsChunked())
	found, ok := cache.Original(t.Context(), desc)
	require.True(t, ok)
	require.Equal(t, desc, found.Descriptor)
	_, ok = cache.Original(t.Context(), ocispec.Descriptor{Digest: blob, Annotations: map[string]string{labels.LabelUncompressed: blob.String()}})
	require.False(t, ok, "another tar")
	_, ok = cache.Original(t.Context(), ocispec.Descriptor{Digest: diffID, Annotations: desc.Annotations})
	require.False(t, ok, "the same tar, in a blob that the cache does not list")
}

// The record's digest is frozen: registries hold it.
func TestARecordWithoutItsOriginalMeansGzip(t *testing.T) {
	const blob digest.Digest = "sha256:bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"
	const text = `{"layers": [{"blob": "` + blob + `", "parent": -1}], "records": [
		{"digest": "sha256:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", "layers": [{"layer": 0}]},
		{"digest": "sha256:fea44a5864a3f9eb341699e3d268c48f06fa13be5e25df7080d370868789a5ce"}]}`
	held := ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerZstd, Digest: blob, Size: 1, Annotations: map[string]string{labels.LabelUncompressed: "sha256:" + strings.Repeat("d", 64)}}
	found, ok := frozenCache(t, string(text), held).Original(t.Context(), held)
	require.True(t, ok)
	require.Equal(t, ocispec.MediaTypeImageLayerGzip, found.MediaType)
	require.Empty(t, found.Digest)
}

// This is version 1, as released. Never change it.
const frozenIndexedCopy = `{
	"layers": [
		{"blob": "sha256:bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb", "parent": -1},
		{"blob": "sha256:cccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc", "parent": -1}
	],
	"records": [
		{"digest": "sha256:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", "layers": [{"layer": 0}]},
		{"digest": "sha256:1a25ae0ddb146ac7342090b60b397759fb1a03025a3b247fe3dd36d6fcc54d93", "layers": [{"layer": 1}]}
	]
}`

func TestAFrozenIndexedCopyIsFound(t *testing.T) {
	annotations := map[string]string{labels.LabelUncompressed: "sha256:" + strings.Repeat("d", 64)}
	blob := func(mediaType, digit string) ocispec.Descriptor {
		return ocispec.Descriptor{MediaType: mediaType, Digest: digest.Digest("sha256:" + strings.Repeat(digit, 64)), Size: 1, Annotations: annotations}
	}
	listed, indexed := blob(ocispec.MediaTypeImageLayerGzip, "b"), blob(ocispec.MediaTypeImageLayerZstd, "c")
	w := &importingWorker{cache: frozenCache(t, frozenIndexedCopy, listed, indexed)}
	chain := w.withIndexedCopies(t.Context(), &solver.Remote{Descriptors: []ocispec.Descriptor{listed}})
	require.Equal(t, []ocispec.Descriptor{indexed}, chain.Descriptors)
	original, _ := w.cache.Original(t.Context(), indexed)
	require.Equal(t, listed, original.Descriptor)
}

// This is version 1, as released. Never change it. The last note is one that a later release might add.
const frozenNotes = `{
	"layers": [{"blob": "sha256:bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb", "parent": -1}],
	"records": [
		{"digest": "sha256:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", "layers": [{"layer": 0}]},
		{"digest": "sha256:fea44a5864a3f9eb341699e3d268c48f06fa13be5e25df7080d370868789a5ce"},
		{"digest": "sha256:9bcee5a69dd44d9e876cd775e3a04dbf5c071490606ceb3376468002f847125c"},
		{"digest": "sha256:03fdd47ecd31f77d36e4f887ad44f545b19f1a64fc1c49425e8d703f3915b03b", "inputs": [[
			{"link": 2, "selector": "original sha256:dddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddd sha256:cccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc 123 application/vnd.oci.image.layer.v1.tar+gzip"},
			{"link": 2, "selector": "start sha256:dddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddd sha256:eeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeee"},
			{"link": 2, "selector": "other note"}
		]]}
	]
}`

func TestFrozenNotesAreRead(t *testing.T) {
	of := func(digit string) digest.Digest { return digest.Digest("sha256:" + strings.Repeat(digit, 64)) }
	annotations := map[string]string{labels.LabelUncompressed: of("d").String()}
	held := ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerZstd, Digest: of("b"), Size: 1, Annotations: annotations}
	cache := frozenCache(t, frozenNotes, held)
	original, _ := cache.Original(t.Context(), held)
	require.Equal(t, ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerGzip, Digest: of("c"), Size: 123, Annotations: annotations}, original.Descriptor)
	require.Equal(t, map[digest.Digest]digest.Digest{of("d"): of("e")}, cache.Starts())
}

func frozenCache(t *testing.T, config string, layers ...ocispec.Descriptor) importedCache {
	chains, provider := v1.NewCacheChains(), v1.DescriptorProvider{}
	for _, layer := range layers {
		provider[layer.Digest] = v1.DescriptorProviderPair{Descriptor: layer}
	}
	require.NoError(t, v1.Parse([]byte(config), provider, chains))
	keys, results, err := v1.NewCacheKeyStorage(chains, nil)
	require.NoError(t, err)
	return importedFrom(t.Context(), solver.NewCacheManager(t.Context(), "frozen", keys, results), nil, nil)
}
