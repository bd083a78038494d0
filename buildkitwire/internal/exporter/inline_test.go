package exporter

import (
	"encoding/json"
	"testing"

	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/cache/remotecache/inline"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/compat"
)

func TestAnInlineCacheKeepsAStepWhoseTarsAreInTheImageUnderOtherBlobs(t *testing.T) {
	blob := func(tar, compression string) ocispec.Descriptor {
		return ocispec.Descriptor{Digest: digest.FromString(tar + compression), Annotations: map[string]string{labels.LabelUncompressed: digest.FromString(tar).String()}}
	}
	steps := map[digest.Digest][]ocispec.Descriptor{
		digest.FromString("base"):  {blob("base", "gzip")},
		digest.FromString("first"): {blob("base", "zstd"), blob("first", "zstd")},
		digest.FromString("last"):  {blob("base", "gzip"), blob("first", "gzip"), blob("last", "gzip")},
		digest.FromString("other"): {blob("base", "gzip"), blob("other", "gzip")},
	}
	exporter, err := InlineByDiffID(inline.ResolveCacheExporterFunc())(t.Context(), nil, nil)
	require.NoError(t, err)
	for key, layers := range steps {
		_, _, err := exporter.Add(key, nil, []solver.CacheExportResult{{Result: &solver.Remote{Descriptors: layers}}})
		require.NoError(t, err)
	}
	var image []digest.Digest
	for _, desc := range steps[digest.FromString("last")] {
		image = append(image, desc.Digest)
	}
	text, err := exporter.(compat.InlineExporter).ExportForLayers(t.Context(), image)
	require.NoError(t, err)

	var records []cachetypes.CacheRecord
	require.NoError(t, json.Unmarshal(text, &records))
	topLayers := map[digest.Digest]int{}
	for _, record := range records {
		for _, result := range record.Results {
			topLayers[record.Digest] = result.LayerIndex
		}
	}
	require.Equal(t, 1, topLayers[digest.FromString("first")])
	require.Equal(t, 2, topLayers[digest.FromString("last")])
	require.NotContains(t, topLayers, digest.FromString("other"))
}
