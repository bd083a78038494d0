package journal

// BuildKit syncs its databases after every change, about 400 times in a short build. An empty state directory has
// nothing to protect yet, so its first build skips these syncs. That saves a fifth of the time of a short cache hit.

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/sirupsen/logrus"
	bolt "go.etcd.io/bbolt"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

// OpenWithDatabases is [Open] for a directory that holds nothing but a worker and its databases. It creates dir, or
// empties it if the machine went down while the databases were unsynced.
func OpenWithDatabases(dir string, delay time.Duration) (*Journal, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if err := convertDatabaseMarker(dir); err != nil {
		return nil, err
	}
	names, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	j, err := Open(dir, delay)
	isTorn := j.wasRebooted && j.skipsDatabaseSyncs
	if err != nil || len(names) > 0 && !isTorn {
		return j, err
	}
	if isTorn {
		logrus.Warnf("emptying %s: the machine went down before the first build there was written to disk", dir)
		if err := removeAllButJournal(dir, names); err != nil {
			return nil, err
		}
	}
	clear(j.entries)
	j.wasRebooted, j.skipsDatabaseSyncs = false, true
	return j, j.rewrite()
}

// removeAllButJournal keeps the journal, so that the next start repeats an interrupted removal.
func removeAllButJournal(dir string, names []os.DirEntry) error {
	for _, name := range names {
		if name.Name() != fileName {
			if err := os.RemoveAll(filepath.Join(dir, name.Name())); err != nil {
				return err
			}
		}
	}
	return disk.Sync(dir)
}

// DelayDatabaseSyncs turns off syncing until the first build is over, if the state directory is new. It must be called
// with all the databases, before any build starts.
func (j *Journal) DelayDatabaseSyncs(databases ...compat.Database) error {
	if !j.skipsDatabaseSyncs {
		return nil
	}
	j.databases = databases
	return setSyncing(databases, false)
}

// syncDatabases syncs the databases now, and turns syncing back on for every later change.
func (j *Journal) syncDatabases() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(j.databases) == 0 {
		return nil
	}
	// Never retry, because a successful sync after a failed one does not prove that the data is on disk.
	err := setSyncing(j.databases, true)
	j.databases = nil
	if err == nil {
		j.skipsDatabaseSyncs = false
		err = j.rewrite()
	}
	if err != nil {
		return fmt.Errorf("syncing %s, which will be emptied after a reboot: %w", j.dir, err)
	}
	return nil
}

// errNoChange rolls back a transaction that was opened only for its lock.
var errNoChange = errors.New("no change")

func setSyncing(databases []compat.Database, on bool) (failures error) {
	for _, update := range databases {
		err := update(func(tx *bolt.Tx) error {
			db := tx.DB()
			db.NoSync, db.NoGrowSync = !on, !on
			if on {
				if err := db.Sync(); err != nil {
					return err
				}
			}
			return errNoChange
		})
		if !errors.Is(err, errNoChange) {
			failures = errors.Join(failures, err)
		}
	}
	return failures
}
