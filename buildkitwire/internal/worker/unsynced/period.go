// Package unsynced lets builds skip waiting for disk syncs. [Snapshots] skips the syncs of each step's files.
// [Period] skips the database syncs during the first build on an empty state directory. BuildKit syncs its databases
// after every change, about 400 times in a short build, although the state has nothing to protect yet.
//
// An unsynced database survives a crash of the process, but not a crash of the machine. So while any database is
// unsynced, a marker file holds the kernel's boot ID. A state directory whose marker holds another boot ID is
// emptied.
package unsynced

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	bolt "go.etcd.io/bbolt"

	"github.com/lazylayer/lazylayer/internal/compat"
)

const (
	markerName = "unsynced"
	bootIDFile = "/proc/sys/kernel/random/boot_id"
)

// Period is the time during which a state directory's databases are not synced.
type Period struct {
	dir string

	mu        sync.Mutex
	marked    bool
	databases []compat.Database
}

// Open creates dir, or empties it if a machine crash may have corrupted it. If dir holds a state that was synced, the
// returned period is already over.
func Open(dir string) (*Period, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	p := &Period{dir: dir}
	boot, _ := os.ReadFile(bootIDFile) // without a boot ID, the databases are always synced
	markedBoot, err := os.ReadFile(p.marker())
	switch {
	case errors.Is(err, os.ErrNotExist):
		if len(entries) > 0 {
			return p, nil
		}
	case err != nil:
		return nil, err
	case len(boot) > 0 && bytes.Equal(markedBoot, boot):
		p.marked = true // only the process died
		return p, nil
	default:
		logrus.Warnf("emptying %s: the machine went down before the first build there was written to disk", dir)
		if err := p.discard(entries); err != nil {
			return nil, err
		}
	}
	if p.marked = len(boot) > 0; !p.marked {
		return p, nil
	}
	if err := os.WriteFile(p.marker(), boot, 0o600); err != nil {
		return nil, err
	}
	return p, errors.Join(syncPath(p.marker()), syncPath(dir))
}

func (p *Period) marker() string { return filepath.Join(p.dir, markerName) }

// discard empties the directory. It removes the marker last, so that the next start repeats an interrupted discard.
func (p *Period) discard(entries []os.DirEntry) error {
	for _, entry := range entries {
		if entry.Name() != markerName {
			if err := os.RemoveAll(filepath.Join(p.dir, entry.Name())); err != nil {
				return err
			}
		}
	}
	if err := syncPath(p.dir); err != nil {
		return err
	}
	return os.Remove(p.marker())
}

// StopSyncing turns off syncing for the databases until the period ends. It must be called with all the databases,
// before any build starts.
func (p *Period) StopSyncing(databases ...compat.Database) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.marked {
		return nil
	}
	p.databases = databases
	return p.setSyncing(false)
}

// BuildBegins returns a function that must be called before the client is told that its build has ended. The period
// ends at that call, or after longest if that is sooner, which limits how much work a crash can lose.
func (p *Period) BuildBegins(longest time.Duration) (ended func()) {
	end := func() {
		if err := p.End(); err != nil {
			logrus.Warn(err)
		}
	}
	timer := time.AfterFunc(longest, end)
	return func() {
		timer.Stop()
		end()
	}
}

// End syncs the databases now, and turns syncing back on for every later change.
func (p *Period) End() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.databases) == 0 {
		return nil
	}
	// Never retry, because a successful sync after a failed one does not prove that the data is on disk.
	err := p.setSyncing(true)
	p.databases = nil
	if err == nil {
		err = errors.Join(os.Remove(p.marker()), syncPath(p.dir))
	}
	if err != nil {
		return fmt.Errorf("syncing %s, which will be emptied after a reboot: %w", p.dir, err)
	}
	return nil
}

// errNoChange rolls back a transaction that was opened only for its lock.
var errNoChange = errors.New("no change")

func (p *Period) setSyncing(on bool) (failures error) {
	for _, update := range p.databases {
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

func syncPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Sync()
}
