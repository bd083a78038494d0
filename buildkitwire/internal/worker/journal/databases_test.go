package unsynced_test

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/unsynced"
	"github.com/lazylayer/lazylayer/internal/compat"
)

// otherBoot is the marker of another boot, in the format of version 1 of the state directory.
const otherBoot = "3b1f5c0e-7a52-4d0b-9c1e-5f2a8d6e4b70\n"

type state struct {
	*unsynced.Period
	db     *bolt.DB
	marker string
}

func open(t *testing.T, dir string, more ...compat.Database) state {
	t.Helper()
	period, err := unsynced.Open(dir)
	require.NoError(t, err)
	db, err := bolt.Open(filepath.Join(dir, "records.db"), 0o600, nil)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	require.NoError(t, period.StopSyncing(append(more, db.Update)...))
	return state{period, db, filepath.Join(dir, "unsynced")}
}

func (s state) requireSynced(t *testing.T, want bool) {
	t.Helper()
	require.Equal(t, !want, s.db.NoSync)
	require.Equal(t, !want, s.db.NoGrowSync)
	_, err := os.Stat(s.marker)
	require.Equal(t, want, os.IsNotExist(err), "the marker: %v", err)
}

func (s state) storeAndClose(t *testing.T) {
	t.Helper()
	require.NoError(t, s.db.Update(func(tx *bolt.Tx) error {
		_, err := tx.CreateBucket([]byte("record"))
		return err
	}))
	require.NoError(t, s.db.Close())
}

func (s state) hasRecord(t *testing.T) (found bool) {
	t.Helper()
	require.NoError(t, s.db.View(func(tx *bolt.Tx) error {
		found = tx.Bucket([]byte("record")) != nil
		return nil
	}))
	return found
}

func TestOnlyTheFirstBuildGoesUnsynced(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	s := open(t, dir)
	ended := s.BuildBegins(10 * time.Second)
	s.requireSynced(t, false)
	ended()
	s.requireSynced(t, true)
	require.NoError(t, s.End())
	s.storeAndClose(t)

	s = open(t, dir)
	defer s.BuildBegins(10 * time.Second)()
	s.requireSynced(t, true)
	require.True(t, s.hasRecord(t))
}

func TestALongFirstBuildIsSyncedAfterTenSeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := open(t, t.TempDir())
		time.Sleep(time.Hour) // the time before the first build does not count
		defer s.BuildBegins(10 * time.Second)()
		time.Sleep(9 * time.Second)
		s.requireSynced(t, false)
		time.Sleep(time.Second)
		synctest.Wait()
		s.requireSynced(t, true)
	})
}

func TestAKilledProcessLosesNothing(t *testing.T) {
	dir := t.TempDir()
	open(t, dir).storeAndClose(t)
	s := open(t, dir)
	require.True(t, s.hasRecord(t))
	require.NoError(t, s.End())
	s.requireSynced(t, true)
}

func TestACrashedMachineStartsEmpty(t *testing.T) {
	for name, marker := range map[string]string{"another boot": otherBoot, "a torn marker": ""} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			s := open(t, dir)
			s.storeAndClose(t)
			require.NoError(t, os.WriteFile(s.marker, []byte(marker), 0o600))
			s = open(t, dir)
			require.False(t, s.hasRecord(t))
			s.requireSynced(t, false)

			s.storeAndClose(t)
			require.True(t, open(t, dir).hasRecord(t), "the marker must now name this boot")
		})
	}
}

func TestAFailedSyncKeepsTheMarker(t *testing.T) {
	var fault error
	s := open(t, t.TempDir(), func(func(*bolt.Tx) error) error { return fault })
	fault = syscall.EIO
	require.ErrorIs(t, s.End(), syscall.EIO)
	require.False(t, s.db.NoSync, "the other databases are synced all the same")
	fault = nil
	require.NoError(t, s.End())
	require.FileExists(t, s.marker)
}
