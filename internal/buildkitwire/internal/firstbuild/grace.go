// Package firstbuild spares the first build on an empty state directory from
// waiting for the disk. BuildKit syncs its databases after every change, some
// 400 times in a short build, to protect a state that does not yet hold anything.
//
// An unsynced database survives the death of the process, but not that of the
// machine. So a marker names the running kernel for as long as any is unsynced,
// and a state whose marker names another is thrown away.
package firstbuild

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
)

const (
	markerName = "unsynced"
	bootIDFile = "/proc/sys/kernel/random/boot_id"
	// longestGrace bounds the work that a crash can cost.
	longestGrace = 10 * time.Second
)

// Database runs a function in a writable transaction, and rolls back on error.
type Database func(func(*bolt.Tx) error) error

// Grace is the time in which a state directory's databases go unsynced.
type Grace struct {
	dir string

	mu        sync.Mutex
	marked    bool
	databases []Database
}

// Open makes dir, or empties it if a crash may have torn it. The grace is
// already over if dir holds a state that was synced.
func Open(dir string) (*Grace, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	g := &Grace{dir: dir}
	boot, _ := os.ReadFile(bootIDFile) // without one, there is no grace
	markedBoot, err := os.ReadFile(g.marker())
	switch {
	case errors.Is(err, os.ErrNotExist):
		if len(entries) > 0 {
			return g, nil
		}
	case err != nil:
		return nil, err
	case len(boot) > 0 && bytes.Equal(markedBoot, boot):
		g.marked = true // only the process died
		return g, nil
	default:
		logrus.Warnf("emptying %s: the machine went down before the first build there was written to disk", dir)
		if err := g.discard(entries); err != nil {
			return nil, err
		}
	}
	if g.marked = len(boot) > 0; !g.marked {
		return g, nil
	}
	if err := os.WriteFile(g.marker(), boot, 0o600); err != nil {
		return nil, err
	}
	return g, errors.Join(syncPath(g.marker()), syncPath(dir))
}

func (g *Grace) marker() string { return filepath.Join(g.dir, markerName) }

// discard removes the marker last, in case it is interrupted.
func (g *Grace) discard(entries []os.DirEntry) error {
	for _, entry := range entries {
		if entry.Name() != markerName {
			if err := os.RemoveAll(filepath.Join(g.dir, entry.Name())); err != nil {
				return err
			}
		}
	}
	if err := syncPath(g.dir); err != nil {
		return err
	}
	return os.Remove(g.marker())
}

// Cover stops syncing the databases, until the grace ends. It must be given all
// of them before any build.
func (g *Grace) Cover(databases ...Database) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.marked {
		return nil
	}
	g.databases = databases
	return g.setSyncing(false)
}

// Building returns a function to call before the client hears that its build
// has ended. The grace ends then, or sooner if the build is long.
func (g *Grace) Building() (ended func()) {
	end := func() {
		if err := g.End(); err != nil {
			logrus.Warn(err)
		}
	}
	timer := time.AfterFunc(longestGrace, end)
	return func() {
		timer.Stop()
		end()
	}
}

// End syncs the databases, now and after every later change.
func (g *Grace) End() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.databases) == 0 {
		return nil
	}
	// There is no second try: a sync that follows a failed one proves nothing.
	err := g.setSyncing(true)
	g.databases = nil
	if err == nil {
		err = errors.Join(os.Remove(g.marker()), syncPath(g.dir))
	}
	if err != nil {
		return fmt.Errorf("syncing %s, which will be emptied after a reboot: %w", g.dir, err)
	}
	return nil
}

// errNoChange rolls back a transaction that was opened only for its lock.
var errNoChange = errors.New("no change")

func (g *Grace) setSyncing(on bool) (failures error) {
	for _, update := range g.databases {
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
