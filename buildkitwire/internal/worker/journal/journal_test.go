package unsynced_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/unsynced"
)

func openSnapshots(t *testing.T, dir string) (_ *unsynced.Snapshots, discarded []uint64) {
	t.Helper()
	s, err := unsynced.OpenSnapshots(dir, func(first uint64) error {
		discarded = append(discarded, first)
		return nil
	})
	require.NoError(t, err)
	return s, discarded
}

// markedFrom returns the number in each marker's name.
func markedFrom(t *testing.T, dir string) (numbers string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, entry := range entries {
		numbers += filepath.Ext(entry.Name())
	}
	return strings.TrimPrefix(numbers, ".")
}

func TestTheMarkerNamesTheFirstSnapshotThatMayNotBeOnDisk(t *testing.T) {
	dir := t.TempDir()
	s, _ := openSnapshots(t, dir)
	mount := func(snapshot uint64, wantOnly bool) func() {
		unmounted, isOnly, err := s.Mount(snapshot)
		require.NoError(t, err)
		require.Equal(t, wantOnly, isOnly)
		return unmounted
	}
	requireAfterSync := func(want string) {
		t.Helper()
		require.NoError(t, s.Sync())
		require.Equal(t, want, markedFrom(t, dir))
	}
	later, earlier, again := mount(9, true), mount(7, true), mount(7, false)
	require.Equal(t, "7", markedFrom(t, dir))
	earlier()
	requireAfterSync("7")
	again()
	require.Equal(t, "7", markedFrom(t, dir))
	requireAfterSync("9")
	later()

	// Simulate a killed process. Its writes are all still in the page cache, so nothing is discarded.
	s, discarded := openSnapshots(t, dir)
	require.Empty(t, discarded)
	require.Equal(t, "9", markedFrom(t, dir))
	requireAfterSync("")
}

func TestAnotherBootsMarkerStaysUntilItsSnapshotsAreDiscarded(t *testing.T) {
	// These names must never change, because existing state directories contain them.
	for name, first := range map[string]uint64{"unsynced-snapshots.3b1f5c0e-7a52-4d0b-9c1e-5f2a8d6e4b70.12": 12, "unsynced-snapshots.damaged": 0} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
		_, err := unsynced.OpenSnapshots(dir, func(uint64) error { return syscall.EIO })
		require.ErrorIs(t, err, syscall.EIO)
		_, discarded := openSnapshots(t, dir)
		require.Equal(t, []uint64{first}, discarded)
		require.NoFileExists(t, filepath.Join(dir, name))
	}
}
