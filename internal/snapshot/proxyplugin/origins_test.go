package proxyplugin

import (
	"testing"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/stretchr/testify/require"
)

// The text is frozen: state directories hold it.
func TestVersion1OriginLabel(t *testing.T) {
	known := newOrigins(nil, nil, t.TempDir())
	known.recall(snapshots.Info{Labels: map[string]string{
		"containerd.io/snapshot/lazylayer.layer":  "v1 sha256:aa sha256:bb 1000 200",
		"containerd.io/snapshot/lazylayer.origin": "v1 registry.example/app:cache",
	}})
	repositories, _ := known.repositories.Get("sha256:aa")
	require.Len(t, repositories, 1)
	require.Equal(t, "registry.example/app:cache", repositories[0].String())
}

// The name is frozen: state directories hold it.
func TestVersion1ReadFailedMarker(t *testing.T) {
	require.Equal(t, "snapshots/7/read-failed", markerBeside("snapshots/7/fs"))
}
