package journal_test

import (
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/journal"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

type state struct {
	*journal.Journal
	db  *bolt.DB
	dir string
}

func open(t *testing.T, dir string, more ...compat.Database) state {
	t.Helper()
	j, err := journal.OpenWithDatabases(dir, 10*time.Second)
	require.NoError(t, err)
	db, err := bolt.Open(filepath.Join(dir, "records.db"), 0o600, nil)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	require.NoError(t, j.DelayDatabaseSyncs(append(more, db.Update)...))
	return state{j, db, dir}
}

func (s state) requireSynced(t *testing.T, want bool) {
	t.Helper()
	require.Equal(t, !want, s.db.NoSync)
	require.Equal(t, !want, s.db.NoGrowSync)
	require.Equal(t, !want, slices.Contains(linesIn(s.dir), "databases"))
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
	ended := s.BuildBegins()
	s.requireSynced(t, false)
	ended()
	s.requireSynced(t, true)
	require.NoError(t, s.Close())
	s.storeAndClose(t)

	s = open(t, dir)
	defer s.BuildBegins()()
	s.requireSynced(t, true)
	require.True(t, s.hasRecord(t))
}

func TestALongFirstBuildIsSyncedAfterTenSeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := open(t, t.TempDir())
		time.Sleep(time.Hour) // the time before the first build does not count
		defer s.BuildBegins()()
		time.Sleep(9 * time.Second)
		s.requireSynced(t, false)
		time.Sleep(time.Second)
		synctest.Wait()
		s.requireSynced(t, true)
	})
}

func TestAKilledProcessLosesNothing(t *testing.T) {
	for _, isEarlierRelease := range []bool{false, true} {
		dir := t.TempDir()
		open(t, dir).storeAndClose(t)
		if isEarlierRelease {
			require.NoError(t, os.Remove(filepath.Join(dir, fileName)))
			require.NoError(t, os.WriteFile(filepath.Join(dir, "unsynced"), []byte(disk.BootID()+"\n"), 0o600))
		}
		s := open(t, dir)
		require.True(t, s.hasRecord(t))
		s.requireSynced(t, false)
		require.NoError(t, s.Close())
		s.requireSynced(t, true)
	}
}

func TestACrashedMachineStartsEmpty(t *testing.T) {
	// These names and texts must never change, because existing state directories contain them.
	for name, file := range map[string][2]string{
		"another boot":                     {fileName, "boot " + otherBoot + "\ndatabases\n"},
		"an earlier release's marker":      {"unsynced", otherBoot + "\n"},
		"an earlier release's torn marker": {"unsynced", ""},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			s := open(t, dir)
			s.storeAndClose(t)
			require.NoError(t, os.WriteFile(filepath.Join(dir, file[0]), []byte(file[1]), 0o600))
			s = open(t, dir)
			require.False(t, s.hasRecord(t))
			s.requireSynced(t, false)

			s.storeAndClose(t)
			require.True(t, open(t, dir).hasRecord(t), "the journal must now name this boot")
		})
	}
}

func TestAFailedSyncIsNeverForgotten(t *testing.T) {
	var fault error
	s := open(t, t.TempDir(), func(func(*bolt.Tx) error) error { return fault })
	fault = syscall.EIO
	require.ErrorIs(t, s.Close(), syscall.EIO)
	require.False(t, s.db.NoSync, "the other databases are synced all the same")
	fault = nil
	require.NoError(t, s.Close())
	require.Contains(t, linesIn(s.dir), "databases")
}
