package fs_test

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestPathsResolveAsInAContainer(t *testing.T) {
	tree, err := fs.Merge([]*fs.Layer{
		layerOf(t, harness.Tar(harness.File("etc/kept", 0o640, []byte("kept")), harness.File("etc/gone", 0o644, nil))),
		layerOf(t, harness.Tar(harness.File("etc/.wh.gone", 0o644, nil), harness.Symlink("etc/absolute", "/etc/kept"),
			harness.Symlink("above", "../../etc"), harness.Symlink("loop", "loop"))),
	})
	require.NoError(t, err)
	for _, name := range []string{"etc/kept", "/etc/absolute", "above/kept", "/../above/../etc/./kept"} {
		file, err := tree.Open(name)
		require.NoError(t, err)
		content, err := io.ReadAll(file)
		require.NoError(t, err)
		require.Equal(t, "kept", string(content), name)
	}
	for name, want := range map[string]error{"etc/gone": unix.ENOENT, "loop": unix.ENOENT, "etc/kept/x": unix.ENOENT, "above": unix.EISDIR} {
		_, err := tree.Open(name)
		require.ErrorIs(t, err, want, name)
	}

	files, err := tree.List("above")
	require.NoError(t, err)
	require.Len(t, files, 2)
	require.Equal(t, "/etc/kept", files[0].Target)
	require.Equal(t, fs.File{Name: "kept", Mode: unix.S_IFREG | 0o640, Size: 4, ModTime: files[0].ModTime}, files[1])
	alone, err := tree.List("etc/absolute")
	require.NoError(t, err)
	require.Equal(t, files[:1], alone)
}
