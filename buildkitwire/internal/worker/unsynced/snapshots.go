package unsynced

// overlayfs syncs each file that it copies up, and syncs the whole filesystem at unmount. A volatile overlay does
// neither, so a machine crash can leave a half-written snapshot with a complete record. To detect this, a marker file
// records the kernel's boot ID and the first snapshot that may not be on disk yet.

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// snapshotsMarker is the prefix of the marker's file name. The boot ID, a dot and the snapshot's number follow. They
// are in the name because a name is durable as soon as its directory is synced.
const snapshotsMarker = "unsynced-snapshots."

// Snapshots tracks which snapshots may not be on disk yet. Snapshots are numbered in the order of their creation.
type Snapshots struct {
	dir, boot string
	syncing   sync.Mutex

	mu sync.Mutex
	// For each unsynced snapshot, mounts counts its current mounts, and changes counts all its mounts and unmounts.
	mounts, changes map[uint64]int
	marker          string // its path, or ""
	first           uint64
}

// OpenSnapshots reads the markers in dir. If a machine crash may have corrupted snapshots, it calls discard with the
// number of the first such snapshot.
func OpenSnapshots(dir string, discard func(first uint64) error) (*Snapshots, error) {
	boot, _ := os.ReadFile(bootIDFile) // without a boot ID, every snapshot is synced
	s := &Snapshots{dir: dir, boot: strings.TrimSpace(string(boot)), mounts: map[uint64]int{}, changes: map[uint64]int{}}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		rest, isMarker := strings.CutPrefix(entry.Name(), snapshotsMarker)
		if !isMarker {
			continue
		}
		markedBoot, number, _ := strings.Cut(rest, ".")
		first, _ := strconv.ParseUint(number, 10, 64) // 0 on error, which covers all snapshots
		marker := filepath.Join(dir, entry.Name())
		if markedBoot == s.boot && s.marker == "" { // only the process died
			s.marker, s.first, s.mounts[first] = marker, first, 0
			continue
		}
		if err := discard(first); err != nil {
			return nil, fmt.Errorf("dropping the steps that were not on disk when the machine went down: %w", err)
		}
		if err := os.Remove(marker); err != nil {
			return nil, err
		}
	}
	return s, nil
}

// Mount must succeed before a snapshot is mounted as volatile. Call unmounted after unmounting the snapshot. isOnly
// is set if the snapshot has no other volatile mount.
func (s *Snapshots) Mount(snapshot uint64) (unmounted func(), isOnly bool, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.boot == "" {
		return nil, false, errors.New("the kernel has no boot ID")
	}
	if s.marker == "" || snapshot < s.first {
		if err := s.mark(snapshot); err != nil {
			return nil, false, err
		}
	}
	count := func(change int) {
		s.mounts[snapshot] += change
		s.changes[snapshot]++
	}
	count(+1)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		count(-1)
	}, s.mounts[snapshot] == 1, nil
}

func (s *Snapshots) mark(first uint64) (err error) {
	marker := filepath.Join(s.dir, snapshotsMarker+s.boot+"."+strconv.FormatUint(first, 10))
	if s.marker == "" {
		err = os.WriteFile(marker, nil, 0o600)
	} else {
		err = os.Rename(s.marker, marker)
	}
	if err != nil {
		return err
	}
	// If the sync fails, the next mount tries again.
	if s.marker, s.first = marker, ^uint64(0); syncPath(s.dir) != nil {
		return fmt.Errorf("%s cannot be synced", s.dir)
	}
	s.first = first
	return nil
}

// Sync writes the snapshots that are not mounted to disk.
func (s *Snapshots) Sync() error {
	s.syncing.Lock()
	defer s.syncing.Unlock()
	s.mu.Lock()
	before, anyUnmounted := maps.Clone(s.changes), slices.Contains(slices.Collect(maps.Values(s.mounts)), 0)
	s.mu.Unlock()
	if !anyUnmounted {
		return nil
	}
	dir, err := os.Open(s.dir)
	if err != nil {
		return err
	}
	if err := errors.Join(os.NewSyscallError("syncfs", unix.Syncfs(int(dir.Fd()))), dir.Close()); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for snapshot, mounts := range s.mounts {
		if mounts == 0 && s.changes[snapshot] == before[snapshot] {
			delete(s.mounts, snapshot)
			delete(s.changes, snapshot)
		}
	}
	if len(s.mounts) > 0 {
		return s.mark(slices.Min(slices.Collect(maps.Keys(s.mounts))))
	}
	if err := os.Remove(s.marker); err != nil {
		return err
	}
	s.marker = ""
	return syncPath(s.dir)
}
