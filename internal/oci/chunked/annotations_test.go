package chunked

import (
	"encoding/json"
	"strings"
	"testing"

	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

var tocDigest = digest.Digest("sha256:" + strings.Repeat("b", 64))

// The text is frozen, because registries store descriptors in this format.
var version1Descriptors = []string{
	`{"mediaType":"application/vnd.oci.image.layer.v1.tar+zstd","digest":"sha256:aa","size":1000,"annotations":{
		"containerd.io/snapshot/stargz/toc.digest":"` + tocDigest.String() + `",
		"io.github.lazylayer.tail-size":"200","io.github.lazylayer.profile":"v1:Y2Bg42bACRjhLAA"}}`,
	`{"mediaType":"application/vnd.oci.image.layer.v1.tar+zstd","digest":"sha256:cc","size":1000,"annotations":{
		"io.github.containers.zstd-chunked.manifest-checksum":"sha256:` + strings.Repeat("d", 64) + `",
		"io.github.lazylayer.toc-digest":"` + tocDigest.String() + `","io.github.lazylayer.tail-size":"200"}}`,
}

func TestVersion1Annotations(t *testing.T) {
	for i, text := range version1Descriptors {
		var desc ocispec.Descriptor
		require.NoError(t, json.Unmarshal([]byte(text), &desc))
		ref, _ := RefOf(desc)
		require.Equal(t, index.Ref{TOCDigest: tocDigest, BlobSize: 1000, TailSize: 200}, ref)
		require.EqualValues(t, []string{"v1:Y2Bg42bACRjhLAA", ""}[i], ProfileOf(desc))
	}
}

// FuzzCache fuzzes the path from a cache's manifest and config to its layers' index references.
func FuzzCache(f *testing.F) {
	f.Add(`{"layers":[`+strings.Join(version1Descriptors, ",")+`]}`, `{"layers":[{"blob":"sha256:aa","parent":-1},{"blob":"sha256:cc"}]}`)
	f.Fuzz(func(t *testing.T, manifestText, configText string) {
		var manifest manifests.Manifest
		var config cachetypes.CacheConfig
		if json.Unmarshal([]byte(manifestText), &manifest) != nil || json.Unmarshal([]byte(configText), &config) != nil {
			return
		}
		chain, _ := manifest.LongestChain(&config)
		require.LessOrEqual(t, len(chain), len(config.Layers))
		for _, desc := range chain {
			ref, indexed := RefOf(desc)
			passedOn, _ := RefOf(WithTOCDigest(desc))
			require.Equal(t, ref, passedOn)
			require.Equal(t, indexed, ref.TOCDigest.Validate() == nil)
			require.GreaterOrEqual(t, ref.TailSize, int64(0))
		}
	})
}
