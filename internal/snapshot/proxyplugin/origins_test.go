package proxyplugin

import (
	"errors"
	"os"
	"testing"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

// This text must never change, because existing state directories contain it.
func TestVersion1OriginLabel(t *testing.T) {
	var asked string
	known := newOrigins(Options{Table: layer.NewTable(), Hosts: func(domain string) ([]docker.RegistryHost, error) {
		asked = domain
		return nil, errors.New("out of reach")
	}}, t.TempDir())
	known.recall(snapshots.Info{Labels: map[string]string{
		"containerd.io/snapshot/lazylayer.layer":  "v1 sha256:aa sha256:bb 1000 200",
		"containerd.io/snapshot/lazylayer.origin": "v1 registry.example/app:cache",
	}})
	require.ErrorContains(t, fetch.Probe(t.Context(), known.Source("sha256:aa"), 1000), "registry.example/app: out of reach")
	require.Equal(t, "registry.example", asked)
}

// This name must never change, because existing state directories contain it.
func TestVersion1ReadFailedMarker(t *testing.T) {
	require.Equal(t, "snapshots/7/read-failed", markerBeside("snapshots/7/fs"))
}

func TestVersion1MountedMarker(t *testing.T) {
	s, snapshot := &Snapshotter{runID: "THIS"}, t.TempDir()
	for text, want := range map[string]bool{disk.BootID() + " OTHER": true, disk.BootID() + " THIS": false, "another-boot OTHER": false} {
		require.NoError(t, os.WriteFile(snapshot+"/mounted", []byte(text), 0o600))
		require.Equal(t, want, s.wasLeftMounted(snapshot+"/fs"), text)
	}
}
