package journal_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/journal"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

const (
	fileName  = "lazylayer-journal-v1"
	otherBoot = "3b1f5c0e-7a52-4d0b-9c1e-5f2a8d6e4b70"
)

// linesIn returns the journal's lines after the boot's.
func linesIn(dir string) []string {
	text, _ := os.ReadFile(filepath.Join(dir, fileName))
	return strings.Split(strings.TrimSpace(string(text)), "\n")[1:]
}

// recovered opens a journal in which only the snapshot "lazy" needs the daemon.
func recovered(t *testing.T, dir string) (_ *journal.Journal, dropped []string) {
	t.Helper()
	j, err := journal.Open(dir, 10*time.Second)
	require.NoError(t, err)
	require.NoError(t, j.Recover(func(snapshot string) bool { return snapshot == "lazy" }, func(snapshots []string) error {
		dropped = snapshots
		return nil
	}))
	return j, dropped
}

func begin(t *testing.T, j *journal.Journal, snapshot string) (end func()) {
	t.Helper()
	end, err := j.Begin(snapshot)
	require.NoError(t, err)
	return end
}

func TestASnapshotIsListedUntilASyncFollowsItsLastWrite(t *testing.T) {
	dir := t.TempDir()
	j, _ := recovered(t, dir)
	requireAfterSync := func(want ...string) {
		t.Helper()
		require.NoError(t, j.Sync())
		require.ElementsMatch(t, want, linesIn(dir))
	}
	long, short, again := begin(t, j, "long"), begin(t, j, "short"), begin(t, j, "short")
	require.Subset(t, linesIn(dir), []string{"open long", "open short"})
	short()
	requireAfterSync("open long", "open short")
	again()
	requireAfterSync("open long")
	long()
	require.Contains(t, linesIn(dir), "closed long")
	require.NoError(t, j.Close())
	require.NoFileExists(t, filepath.Join(dir, fileName))
}

func TestAFinishedWriteIsSyncedWithinAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		j, _ := recovered(t, dir)
		begin(t, j, "step")()
		time.Sleep(59 * time.Second)
		require.NotEmpty(t, linesIn(dir))
		time.Sleep(time.Second)
		synctest.Wait()
		require.Empty(t, linesIn(dir))
	})
}

func TestVersion1OfTheJournalStillOpens(t *testing.T) {
	const entries = "\nopen done\nopen extract-1 sha256:2\nopen lazy\nclosed done\nclo\x00\x00"
	for boot, want := range map[string][]string{otherBoot: {"done", "extract-1 sha256:2", "lazy"}, disk.BootID(): {"lazy"}} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, fileName), []byte("boot "+boot+entries), 0o600))
		failing, err := journal.Open(dir, time.Hour)
		require.NoError(t, err)
		require.ErrorIs(t, failing.Recover(func(string) bool { return true }, func([]string) error { return syscall.EIO }), syscall.EIO)

		j, dropped := recovered(t, dir)
		require.ElementsMatch(t, want, dropped)
		require.NoError(t, j.Close())
		require.Empty(t, linesIn(dir))
	}
}

func TestAKillSparesALazyMountThatNoStepHas(t *testing.T) {
	dir := t.TempDir()
	killed, _ := recovered(t, dir)
	begin(t, killed, "lazy")()
	j, dropped := recovered(t, dir)
	require.Empty(t, dropped)
	require.NoError(t, j.Close())
}

func TestAnEarlierReleasesMarkerStaysUntilItsSnapshotsAreDropped(t *testing.T) {
	// These names must never change, because existing state directories contain them.
	for name, want := range map[string][]uint64{otherBoot + ".12": {12}, "damaged": {0}, disk.BootID() + ".12": nil} {
		dir := t.TempDir()
		marker := filepath.Join(dir, "unsynced-snapshots."+name)
		require.NoError(t, os.WriteFile(marker, nil, 0o600))
		if want != nil {
			require.ErrorIs(t, journal.ClearSnapshotMarkers(dir, func(uint64) error { return syscall.EIO }), syscall.EIO)
		}
		var dropped []uint64
		require.NoError(t, journal.ClearSnapshotMarkers(dir, func(first uint64) error {
			dropped = append(dropped, first)
			return nil
		}))
		require.Equal(t, want, dropped)
		require.NoFileExists(t, marker)
	}
}
