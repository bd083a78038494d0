package toplayer

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/inputs"
)

func lowerLayer(t *testing.T) mount.Mount {
	if os.Geteuid() != 0 {
		t.Skip("mounting an overlay needs root")
	}
	dir := t.TempDir()
	for name, size := range map[string]int{"small": 10, "medium": 20, "large": 30} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), make([]byte, size), 0o644))
	}
	return mount.Mount{Type: "bind", Source: dir}
}

var earlier = inputs.Earlier{Time: 100, IsRegular: true}

func TestTheLargestFilesAreLeftOutIfThereIsNoRoom(t *testing.T) {
	times := inputs.Times{"/small": earlier, "/medium": earlier, "/large": earlier}
	l, err := New(t.Context(), t.TempDir(), lowerLayer(t), times, 59)
	require.NoError(t, err)
	require.Equal(t, 2, l.Files)
	require.NoFileExists(t, l.files()+"/large")
	info, err := os.Stat(l.files() + "/medium")
	require.NoError(t, err)
	require.EqualValues(t, 100, info.ModTime().Unix())
}

func TestASymlinkIsNotFollowedOutOfTheLayers(t *testing.T) {
	base, outside, parent := lowerLayer(t), lowerLayer(t).Source, t.TempDir()
	require.NoError(t, os.Symlink(outside, base.Source+"/link"))
	_, err := New(t.Context(), parent, base, inputs.Times{"/link/small": earlier}, 100)
	require.ErrorContains(t, err, "not a directory")
	left, err := os.ReadDir(parent)
	require.NoError(t, err)
	require.Empty(t, left)
}
