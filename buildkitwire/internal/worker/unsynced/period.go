// Package unsynced spares builds from waiting for the disk: each step for its files, with [Snapshots], and the
// first build on an empty state directory for the databases, with [Period]. BuildKit syncs its databases after every change, some
// 400 times in a short build, to protect a state that does not yet hold anything.
//
// An unsynced database survives the death of the process, but not that of the
// machine. So a marker names the running kernel for as long as any is unsynced,
// and a state whose marker names another is thrown away.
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

// Period is the time in which a state directory's databases go unsynced.
type Period struct {
	dir string

	mu        sync.Mutex
	marked    bool
	databases []compat.Database
}

// Open makes dir, or empties it if a crash may have torn it. The period is
// already over if dir holds a state that was synced.
func Open(dir string) (*Period, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	p := &Period{dir: dir}
	boot, _ := os.ReadFile(bootIDFile) // without one, there is no period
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

// discard removes the marker last, in case it is interrupted.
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

// StopSyncing leaves the databases unsynced until the period ends. It must be given all
// of them before any build.
func (p *Period) StopSyncing(databases ...compat.Database) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.marked {
		return nil
	}
	p.databases = databases
	return p.setSyncing(false)
}

// BuildBegins returns a function to call before the client hears that its build
// has ended. The period ends then, or after longest, which bounds the work that a crash can cost.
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

// End syncs the databases, now and after every later change.
func (p *Period) End() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.databases) == 0 {
		return nil
	}
	// There is no second try: a sync that follows a failed one proves nothing.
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
