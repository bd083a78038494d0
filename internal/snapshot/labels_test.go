package snapshot

import (
	"fmt"
	"testing"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// This text must never change, because existing state directories contain it.
func TestVersion1Labels(t *testing.T) {
	for stored, want := range map[string]layer.Layer{
		"v1 sha256:aa sha256:bb 1000 200":      {Kind: layer.KindLazy, Blob: "sha256:aa", Index: index.Ref{TOCDigest: "sha256:bb", BlobSize: 1000, TailSize: 200}},
		"streamed-v1 sha256:aa sha256:cc 1000": {Kind: layer.KindStreamed, Blob: "sha256:aa", Index: index.Ref{BlobSize: 1000}, DiffID: "sha256:cc"},
	} {
		l, err := parseLayerLabel(stored)
		require.NoError(t, err)
		require.Equal(t, want, l)

		var info snapshots.Info
		require.NoError(t, Acceptance{layer: want}.Labels("target")(&info))
		require.Equal(t, stored, info.Labels["containerd.io/snapshot/lazylayer.layer"])
	}
	_, err := parseLayerLabel("v2 something else")
	require.ErrorContains(t, err, "this release cannot read")

	usage, blob, err := parseUsageLabel(map[string]string{"containerd.io/snapshot/lazylayer.usage": "v1 4096 3 sha256:aa"}[usageLabel])
	require.NoError(t, err)
	require.Equal(t, snapshots.Usage{Size: 4096, Inodes: 3}, usage)
	require.EqualValues(t, "sha256:aa", blob)
}

func FuzzLabels(f *testing.F) {
	for _, label := range []string{"v1 sha256:aa sha256:bb 1000 200", "streamed-v1 sha256:aa sha256:cc 1000", "v1 4096 3 sha256:aa"} {
		f.Add(label)
	}
	f.Fuzz(func(t *testing.T, label string) {
		if usage, blob, err := parseUsageLabel(label); err == nil {
			again, sameBlob, err := parseUsageLabel(fmt.Sprintf(usageFormat, usage.Size, usage.Inodes, blob))
			require.NoError(t, err)
			require.Equal(t, usage, again)
			require.Equal(t, blob, sameBlob)
		}
		if l, err := parseLayerLabel(label); err == nil {
			require.NotEqual(t, l.IsLazy(), l.IsStreamed())
			again, err := parseLayerLabel(formatLayerLabel(l))
			require.NoError(t, err)
			require.Equal(t, l, again)
		}
	})
}
