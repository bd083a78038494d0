package cachemounts

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/storedmount"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

var frozenState = strings.ReplaceAll(`{"below":{"id":"//c","used":"2026-12-01T02:03:04Z","wanted":"2026-12-01T00:00:00Z","files":3,"size":40,`+
	`"listing":{"digest":"HASH1","size":5,"diffID":"HASH2"},"packs":[{"digest":"HASH3","size":6,"diffID":"HASH4","tocDigest":"HASH5","tailSize":2}]},"boot":"b"}`,
	"HASH", "sha256:"+strings.Repeat("0", 63))

func TestVersion1OfTheStateStillOpens(t *testing.T) {
	require.Equal(t, "lazylayer.cache-mount-v1", stateKey)
	s := decodeState(frozenState)
	require.Equal(t, "b", s.Boot)
	require.Equal(t, "//c", s.Below.ID)
	require.EqualValues(t, 5, s.Below.Listing.Size)
	ref := s.Below.Packs[0].Layer().Index
	require.Equal(t, []any{"5", int64(6), int64(2)}, []any{ref.TOCDigest.Encoded()[63:], ref.BlobSize, ref.TailSize})
}

func TestADamagedStateEmptiesItsMount(t *testing.T) {
	for _, text := range []string{"{}", frozenState[:40], strings.Replace(frozenState, "sha256:0", "sha256:", 1)} {
		require.Zero(t, decodeState(text), text)
	}
}

func TestVersion1OfTheNotesStillOpens(t *testing.T) {
	require.Equal(t, []string{"lazylayer.cache-mount-notes-v1", "lazylayer.inputs-v1", "lazylayer.listing-v1", "lazylayer.lost-writes-v1"},
		[]string{notesKey, inputsKey, listingKey, lostWritesKey})
	require.Equal(t, notes{Targets: []string{"/c"}, Peers: map[string]string{`"/d"`: "m"}, Unrestored: time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC)},
		decodeNotes(`{"targets":["/c"],"peers":{"\"/d\"":"m"},"unrestored":"2027-01-02T03:04:05Z"}`))
	require.Equal(t, notes{Origin: "sha256:a", Writers: storedmount.Writers{"w"}}, decodeNotes(`{"origin":"sha256:a","writers":["w"]}`))
	require.EqualValues(t, 7, decodeState(`{"listing":{"size":7},`+frozenState[1:]).Listing.Size)
}

func TestAnEarlierReleasesMountIsTornByARebootOrAKill(t *testing.T) {
	snapshot := t.TempDir()
	upper, thisBoot := snapshot+"/fs", state{Boot: disk.BootID()}
	require.True(t, decodeState(frozenState).isTorn(upper))
	require.False(t, thisBoot.isTorn(upper))
	require.NoError(t, os.MkdirAll(snapshot+"/work/work/incompat", 0o700))
	require.True(t, thisBoot.isTorn(upper))
	require.False(t, state{}.isTorn(upper), "the journal decides")
}
