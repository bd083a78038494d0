package storedmount

import (
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

func TestAPacksProfileFollowsWhatStepsRead(t *testing.T) {
	blobs := store{}
	first, _ := blobs.save(t, scan(t, directoryWith(t, 10, "0", "1", "2", "3")), Stored{})
	require.Empty(t, first.Packs[0].Profile, "no step has read anything yet")
	expected := []byte{1, 2, 2, 0}
	first.Packs[0].Profile = profiles.Encode(expected)
	const mounted = 1 << 40
	profileAfter := func(opened []int, seen ...byte) []byte {
		tree := blobs.tree(t, first.Stored)
		for _, i := range opened {
			tree.Root.Children[i].Used = mounted
		}
		saved, _ := blobs.save(t, tree, Stored{}, func(o *SaveOptions) {
			o.Reads = Reads{map[digest.Digest][]byte{first.Packs[0].Digest: seen}, mounted}
		})
		return must(profiles.Decode(saved.Packs[0].Profile, len(expected)))(t)
	}
	require.Equal(t, []byte{0, 2, 0, 5}, profileAfter([]int{1, 3}, 0, fetch.Warmed, fetch.Warmed, 5))
	require.Equal(t, expected, profileAfter(nil, fetch.Warmed, fetch.Warmed, 0, 0), "no step has read the mount")
}
