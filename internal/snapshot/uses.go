package snapshot

import (
	"os"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
)

// uses counts the users of each FUSE mount.
type uses struct {
	mu    sync.Mutex
	byDir map[string]*use
	// patience is how long a layer stays mounted after its last use. Zero means forever.
	patience time.Duration
}

func newUses() *uses { return &uses{byDir: map[string]*use{}} }

type use struct {
	holders int
	unmount *time.Timer
}

// UnmountUnusedAfter unmounts each layer that has been unused for the given time, to free its thread, file descriptor
// and memory. The caller must hold [Snapshotter.Use] around every use of a layer, and must call this method before
// the first use.
func (s *Snapshotter) UnmountUnusedAfter(patience time.Duration) { s.uses.patience = patience }

// hold keeps the given mount points mounted until release is called. Empty strings in dirs are ignored.
func (s *Snapshotter) hold(dirs []string) (release func()) {
	if s.uses.patience == 0 {
		return func() {}
	}
	dirs = slices.DeleteFunc(slices.Clone(dirs), func(dir string) bool { return dir == "" })
	s.uses.mu.Lock()
	defer s.uses.mu.Unlock()
	for _, dir := range dirs {
		if s.uses.byDir[dir] == nil {
			s.uses.byDir[dir] = &use{unmount: time.AfterFunc(s.uses.patience, func() { s.unmountIfUnused(dir) })}
		}
		s.uses.byDir[dir].holders++
	}
	return func() {
		s.uses.mu.Lock()
		defer s.uses.mu.Unlock()
		for _, dir := range dirs {
			s.uses.byDir[dir].holders--
			s.uses.byDir[dir].unmount.Reset(s.uses.patience)
		}
	}
}

func (s *Snapshotter) unmountIfUnused(dir string) {
	s.uses.mu.Lock()
	defer s.uses.mu.Unlock()
	if u := s.uses.byDir[dir]; u == nil || u.holders > 0 {
		return
	}
	delete(s.uses.byDir, dir)
	if _, isLayer := s.layersByDir.Load(dir); !isLayer {
		return
	}
	if err := s.server.Unmount(dir); err != nil {
		logrus.Warnf("unmounting an unused layer: %v", err)
	}
	_ = os.Remove(dir) // an overlay that refers to dir must fail instead of seeing an empty layer
}
