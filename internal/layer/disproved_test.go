package layer

import (
	"os"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
)

// The file name is frozen, because existing state directories use it.
func TestVersion1Disproved(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, fstest.MapFS{"disproved-v1/b68ad689d6d1ec110ea1c13617437ad6f3766d4b3b309f6a603a222e07a0164f": {}}))
	stored, err := LoadDisprovedIndexes(dir)
	require.NoError(t, err)
	sound, declined := stored.First([]Layer{
		{Blob: "sha256:aa", DiffID: "sha256:cc"},
		{Blob: "sha256:dd", Index: index.Ref{TOCDigest: "sha256:bb"}},
		{Blob: "sha256:aa", Index: index.Ref{TOCDigest: "sha256:bb"}},
	})
	require.Equal(t, 2, sound)
	require.EqualError(t, declined, "layer sha256:aa: its index disagrees with its tar")
}
