package cachemounts

// An export or an extraction reads a mount without holding its lock, so that it neither waits for steps nor delays them.

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// usage is what tells whether steps have had a mount between two moments.
type usage struct {
	opens, resets int64
	// busySince is zero if no step has the mount. isExclusive is set if the latest step does not share it.
	busySince   time.Time
	isExclusive bool
}

// usage needs the mount's lock.
func (m *mount) usage() usage { return usage{m.opens, m.resets.Load(), m.busySince, m.isExclusive} }

// isUndisturbed reports whether no step has had the mount since an earlier moment.
func (u usage) isUndisturbed(earlier usage) bool { return u == earlier && u.busySince.IsZero() }

// treeSnapshot is a mount's tree at one moment.
type treeSnapshot struct {
	*storedmount.Tree
	usage usage
	start time.Time
	// extracted is when the mount was restored by extraction.
	extracted time.Time
	// unfinished counts the files that are left out because a step is writing to them.
	unfinished int
	pinned     *os.File
}

func (s *treeSnapshot) close() {
	if s.pinned != nil {
		_ = s.pinned.Close() // it is only read
	}
}

// beginSnapshot needs the mount's lock. It lists a lazy mount at once. For a directory, it leaves the Tree nil.
func (m *mount) beginSnapshot(ctx context.Context) (_ *treeSnapshot, err error) {
	s := &treeSnapshot{usage: m.usage(), start: time.Now(), extracted: m.extracted}
	if m.seed == nil || m.seed.overlaid != nil {
		return s, nil
	}
	if s.pinned, err = writable.Pin(m.seed.files.Data()); err != nil {
		return nil, err
	}
	if m.steps > 0 && !m.isExclusive {
		s.Tree, s.unfinished, err = m.seed.served.Snapshot(ctx)
	} else { // as the last step left it
		s.Tree, err = m.seed.files.Read(m.seed.Packs)
	}
	if err != nil {
		s.close()
		return nil, err
	}
	s.Local = s.pinned
	s.OpenChunks = func(pack storedmount.Pack) []index.Chunk { return m.manager.Lazy.OpenChunks(ctx, pack) }
	return s, nil
}

var (
	errBeingChanged = errors.New("another build's step has locked it and is changing it")
	errMayBeWrong   = errors.New("a read failed while another build's step had it")
)

// clockTick is how far the clock from which files get their times may lag.
const clockTick = 10 * time.Millisecond

// scanBesideSteps sets the snapshot's tree for a plain directory, and returns the mount's usage after that.
//
// A step that shares a mount expects to find other steps' work half done, but only as it was at one moment, and without
// half-written files. A step that locks a mount expects to find no such work.
func (m *mount) scanBesideSteps(ctx context.Context, name storedmount.Name, s *treeSnapshot) (now usage, err error) {
	const attempts = 5
	for range attempts {
		start := time.Now()
		if s.Tree, err = m.scanDirectory(ctx, name); err != nil {
			return now, err
		} else if err := m.lock(ctx); err != nil {
			return now, err
		}
		now = m.usage()
		m.unlock()
		wasLocked := s.usage.isExclusive && !s.usage.busySince.IsZero() || now.isExclusive && now.opens != s.usage.opens
		switch {
		case now.isUndisturbed(s.usage):
			return now, nil
		case wasLocked && s.hasChangedSince(s.disturbedSince(), func(*writable.Inode) bool { return true }):
			return now, errBeingChanged
		case !s.hasChangedSince(start, (*writable.Inode).IsDir):
			s.unfinished = s.LeaveOutUnfinished(writable.TimeOf(s.disturbedSince().Add(-clockTick)))
			return now, nil
		}
		time.Sleep(2 * clockTick)
	}
	return now, errors.New("another build's step keeps changing its directories")
}

func (s *treeSnapshot) hasChangedSince(start time.Time, counts func(*writable.Inode) bool) bool {
	since := writable.TimeOf(start.Add(-clockTick))
	for f := range s.Root.Inodes() {
		if counts(f) && f.Changed.Compare(since) >= 0 {
			return true
		}
	}
	return false
}

func (s *treeSnapshot) disturbedSince() time.Time {
	if s.usage.busySince.IsZero() {
		return s.start
	}
	return s.usage.busySince
}
