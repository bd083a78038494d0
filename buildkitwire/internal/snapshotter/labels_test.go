package snapshotter

import (
	"testing"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/index"
)

// The text is frozen: state directories hold it.
func TestVersion1LayerLabel(t *testing.T) {
	const stored = "v1 sha256:aa sha256:bb 1000 200"
	want := mountserver.Layer{Blob: "sha256:aa", Index: index.Ref{TOCDigest: "sha256:bb", BlobSize: 1000, TailSize: 200}}
	layer, err := parseLayerLabel(stored)
	require.NoError(t, err)
	require.Equal(t, want, layer)

	var info snapshots.Info
	require.NoError(t, LazyLabels("target", want)(&info))
	require.Equal(t, stored, info.Labels["containerd.io/snapshot/lazylayer.layer"])

	_, err = parseLayerLabel("v2 something else")
	require.ErrorContains(t, err, "this release cannot read")
}
