package cachemounts

// A lazy mount becomes a plain one in two changes, to its directory and to its record. The record names the new
// directory first, so that the next daemon can tell which of the two it finds after a crash.

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/moby/buildkit/util/bklog"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/storedmount"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

// CompleteAll turns each lazy cache mount into a plain directory, as in stock. It stops when ctx ends.
func (m *Manager) CompleteAll(ctx context.Context) {
	for _, mount := range m.allMounts(ctx) {
		mount.completeIfFree(ctx, true)
	}
}

// completeIfFree fully extracts the mount, unless the mount is in use or there is no room.
func (m *mount) completeIfFree(ctx context.Context, isIdle bool) {
	if s, _ := stateOf(m.record); s.Below == nil || ctx.Err() != nil || !m.tryLockUnused() {
		return
	}
	defer m.unlock()
	s, _ := stateOf(m.record)
	if s.Below == nil {
		return
	}
	err := m.loadSeed(ctx, s, nil)
	if err == nil {
		err = m.complete(ctx, isIdle)
	}
	if err == nil {
		bklog.G(ctx).Infof("cache mount %s is a native directory", s.Below.Name)
	} else if ctx.Err() == nil {
		bklog.G(ctx).Warnf("cache mount %s still depends on its cache: %v", s.Below.Name, err)
		if m.seed != nil {
			m.seed.unmount(ctx)
		}
	}
}

// complete extracts the whole mount into a sibling of its directory, and then swaps the two directories. An idle
// daemon syncs first, so that a power cut does not cost a mount that was on disk.
func (m *mount) complete(ctx context.Context, isIdle bool) (err error) {
	if isIdle { // idle work is often interrupted, and the chunk cache keeps what has arrived by then
		err = m.manager.Lazy.FetchStored(ctx, m.seed.Stored)
	} else {
		err = m.manager.Lazy.CheckRoomFor(ctx, m.seed.Stored)
	}
	if err != nil {
		return err
	}
	dir, err := m.directory(ctx)
	if err != nil {
		return err
	}
	root, _, err := dir.scan(ctx, m.seed.Name, m.seed)
	if err != nil {
		return err
	}
	if err := errors.Join(os.RemoveAll(dir.sibling()), os.Mkdir(dir.sibling(), 0o700)); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir.sibling())) }()
	known, err := storedmount.Extract(ctx, root, dir.sibling(), m.seed.Packs, m.manager.Blobs.BulkSource)
	if err != nil {
		return err
	}
	written := func() {}
	if isIdle {
		err = m.manager.Journal.Sync()
	} else {
		written, err = m.manager.Journal.Begin(m.record.ID())
	}
	if err != nil {
		return err
	}
	defer written()
	if err := m.checkExists(ctx); err != nil {
		return err
	}
	s, _ := stateOf(m.record)
	m.dropSeed(ctx)
	if err := m.swap(dir, s); err != nil {
		return err
	}
	m.known, m.since = known, time.Now()
	m.manager.noteWay(*s.Below, layer.Native)
	return nil
}

// sibling is where a lazy mount is extracted to.
func (d directory) sibling() string { return d.path + ".complete" }

// swap exchanges the mount's directory with its sibling.
func (m *mount) swap(dir directory, s state) error {
	var complete unix.Stat_t
	if err := unix.Lstat(dir.sibling(), &complete); err != nil {
		return os.NewSyscallError("lstat", err)
	}
	s.Swap = complete.Ino
	if err := m.saveState(s); err != nil {
		return err
	}
	err := unix.Renameat2(unix.AT_FDCWD, dir.sibling(), unix.AT_FDCWD, dir.path, unix.RENAME_EXCHANGE)
	return errors.Join(os.NewSyscallError("renameat2", err), m.recordSwap(dir, s))
}

// recordSwap makes the record agree with the directory, whether or not the exchange took place.
func (m *mount) recordSwap(dir directory, s state) error {
	var current unix.Stat_t
	if err := errors.Join(disk.Sync(filepath.Dir(dir.path)), unix.Lstat(dir.path, &current)); err != nil {
		return err
	}
	if current.Ino == s.Swap {
		return errors.Join(m.clearState(), compat.ForgetSize(m.record))
	}
	s.Swap = 0
	return m.saveState(s)
}

// finishSwaps repairs the mounts whose swap a crash has interrupted.
func (m *Manager) finishSwaps(ctx context.Context) {
	for _, mount := range m.allMounts(ctx) {
		s, _ := stateOf(mount.record)
		if s.Swap == 0 {
			continue
		}
		dir, err := mount.directory(ctx)
		if err == nil {
			err = errors.Join(mount.recordSwap(dir, s), os.RemoveAll(dir.sibling()))
		}
		if err != nil {
			bklog.G(ctx).Warnf("cache mount %s may be dropped: %v", mount.label(), err)
		}
	}
}
