// Package journal records what a worker has written but not yet synced, so that builds need not wait for the disk.
//
// A snapshot is entered in the journal before anything writes to it, and leaves once a later sync has passed. After a
// reboot, the snapshots that are still listed are dropped. If only the process died, the kernel still has the writes.
package journal

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/containerd/continuity"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

// The journal's file and the kinds of its lines, which docs/format.md describes.
const (
	fileName      = "lazylayer-journal-v1"
	bootLine      = "boot"
	databasesLine = "databases"
	openLine      = "open"
	closedLine    = "closed"
)

// delaysBeforeSync sets how long a finished write may stay unsynced, which limits the work that a crash can lose.
const delaysBeforeSync = 6

func isThisBoot(id string) bool { return id != "" && id == disk.BootID() }

// Journal is safe for concurrent use, once [Journal.Recover] has returned.
type Journal struct {
	dir   string
	delay time.Duration
	// wasRebooted is set if the entries that Open found are from another boot.
	wasRebooted bool

	syncing sync.Mutex

	mu      sync.Mutex
	file    *os.File // nil if the file must be written anew
	entries map[string]*entry
	timer   *time.Timer // set while a sync is due
	// skipsDatabaseSyncs is set until the first build on an empty state directory is over.
	skipsDatabaseSyncs bool
	databases          []compat.Database
}

// entry is a snapshot that may not be on disk.
type entry struct {
	writers int
	// isFlushing is set if nothing has written to the snapshot since the running sync began.
	isFlushing bool
	// hasFailed keeps the entry for good, because a sync that passes after a failed one proves nothing.
	hasFailed bool
}

// Open reads the journal in dir. delay is the daemon's delay before background work.
func Open(dir string, delay time.Duration) (*Journal, error) {
	j := &Journal{dir: dir, delay: delay, entries: map[string]*entry{}}
	text, err := os.ReadFile(j.path())
	if errors.Is(err, os.ErrNotExist) {
		return j, nil
	}
	j.wasRebooted = true
	for line := range strings.SplitSeq(string(text), "\n") {
		// Any other line is a torn one. It was never synced, so nothing was written on the strength of it.
		switch kind, value, _ := strings.Cut(line, " "); kind {
		case bootLine:
			j.wasRebooted = !isThisBoot(value)
		case databasesLine:
			j.skipsDatabaseSyncs = true
		case openLine:
			j.entries[value] = &entry{writers: 1}
		case closedLine:
			j.entries[value] = &entry{}
		}
	}
	return j, err
}

func (j *Journal) path() string { return filepath.Join(j.dir, fileName) }

// Begin must succeed before anything writes to the named snapshot. Call end after the last write.
func (j *Journal) Begin(snapshot string) (end func(), _ error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	e, isListed := j.entries[snapshot]
	if !isListed {
		e = &entry{}
	}
	// While the databases are unsynced, a reboot drops everything, so the line need not be on disk.
	if err := j.append(openLine, snapshot, !isListed && !j.skipsDatabaseSyncs); err != nil {
		return nil, fmt.Errorf("writing the journal: %w", err)
	}
	e.writers, e.isFlushing, j.entries[snapshot] = e.writers+1, false, e
	return sync.OnceFunc(func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		e.writers--
		if e.writers > 0 {
			return
		}
		_ = j.append(closedLine, snapshot, false) // without this line, a restart only assumes the worst
		if j.timer == nil {
			j.timer = time.AfterFunc(max(delaysBeforeSync*j.delay, time.Second), j.syncOrWarn)
		}
	}), nil
}

func (j *Journal) has(snapshot string) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.entries[snapshot] != nil
}

// append adds a line to the file. The caller holds j.mu.
func (j *Journal) append(kind, snapshot string, mustSync bool) (err error) {
	if j.file == nil {
		if err := j.rewrite(); err != nil {
			return err
		}
	}
	_, err = fmt.Fprintln(j.file, kind, snapshot)
	if err == nil && mustSync {
		err = j.file.Sync()
	}
	if err != nil {
		j.closeFile()
	}
	return err
}

// rewrite replaces the file with one that lists only what is unsynced now. The caller holds j.mu.
func (j *Journal) rewrite() (err error) {
	j.closeFile()
	text := fmt.Appendln(nil, bootLine, disk.BootID())
	if j.skipsDatabaseSyncs {
		text = fmt.Appendln(text, databasesLine)
	}
	for _, snapshot := range slices.Sorted(maps.Keys(j.entries)) {
		kind := closedLine
		if j.entries[snapshot].writers > 0 {
			kind = openLine
		}
		text = fmt.Appendln(text, kind, snapshot)
	}
	if err := errors.Join(continuity.AtomicWriteFile(j.path(), text, 0o600), disk.Sync(j.dir)); err != nil {
		return err
	}
	j.file, err = os.OpenFile(j.path(), os.O_WRONLY|os.O_APPEND, 0)
	return err
}

func (j *Journal) closeFile() {
	if j.file != nil {
		_ = j.file.Close() // each line that matters has been synced
	}
	j.file = nil
}

// Sync writes the whole filesystem to disk, and removes the snapshots that nothing wrote to meanwhile from the journal.
func (j *Journal) Sync() error { return j.sync(true) }

func (j *Journal) sync(isForced bool) error {
	j.syncing.Lock()
	defer j.syncing.Unlock()
	if !j.beginFlush() && !isForced {
		return nil
	}
	err := disk.SyncFilesystem(j.dir)
	j.mu.Lock()
	defer j.mu.Unlock()
	if err != nil {
		for _, e := range j.entries {
			e.hasFailed = true
		}
		return err
	}
	maps.DeleteFunc(j.entries, func(_ string, e *entry) bool { return e.isFlushing })
	return j.rewrite()
}

// beginFlush reports whether a sync would remove any entry.
func (j *Journal) beginFlush() (isUseful bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.timer != nil {
		j.timer.Stop()
		j.timer = nil
	}
	for _, e := range j.entries {
		e.isFlushing = e.writers == 0 && !e.hasFailed
		isUseful = isUseful || e.isFlushing
	}
	return isUseful
}

func (j *Journal) syncOrWarn() {
	if err := j.sync(false); err != nil {
		logrus.Warnf("the latest steps' results will be dropped after a reboot: %v", err)
	}
}

// BuildBegins returns a function that must be called before the client is told that its build has ended. That function
// waits only for the databases, and syncs the build's snapshots in the background.
func (j *Journal) BuildBegins() (ended func()) {
	syncDatabases := func() {
		if err := j.syncDatabases(); err != nil {
			logrus.Warn(err)
		}
	}
	timer := time.AfterFunc(j.delay, syncDatabases) // limits what a crash in a long first build can lose
	return func() {
		timer.Stop()
		syncDatabases()
		go j.syncOrWarn()
	}
}

// Close syncs everything, and removes the journal's file if nothing is left in it. A later Begin creates it again.
func (j *Journal) Close() error {
	if err := errors.Join(j.sync(false), j.syncDatabases()); err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.closeFile(); len(j.entries) > 0 || j.skipsDatabaseSyncs {
		return nil
	}
	return os.RemoveAll(j.path())
}
