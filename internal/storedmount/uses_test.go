package storedmount

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

func TestAPacksProfileFollowsWhatStepsRead(t *testing.T) {
	dir, blobs := t.TempDir(), store{}
	for i := range 6 {
		require.NoError(t, os.WriteFile(filepath.Join(dir, fmt.Sprint(i)), fmt.Append(nil, "file", i), 0o600))
	}
	first, _ := blobs.save(t, must(Scan(t.Context(), dir))(t), Stored{})
	expected := []byte{1, 1, 2, 2, profiles.Guessed, profiles.Guessed}
	first.Packs[0].Profile = profiles.Encode(expected)
	profileAfter := func(seen ...byte) []byte {
		saved := must(Save(t.Context(), blobs.tree(t, first.Stored), SaveOptions{
			Packs: first.Packs, Sources: blobs.source, MaxSize: 1 << 20, Recorded: map[digest.Digest][]byte{first.Packs[0].Digest: seen},
		}))(t)
		return must(profiles.Decode(saved.Packs[0].Profile, len(expected)))(t)
	}
	require.Equal(t, []byte{3, 3, 0, 0, profiles.Guessed - 1, 0}, profileAfter(3, fetch.Warmed, 0, fetch.Warmed, fetch.LastWave, 0))
	require.Equal(t, expected, profileAfter(0, fetch.Warmed, 0, fetch.Warmed, 0, 0), "no step has read the mount")
}
