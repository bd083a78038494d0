package cachemounts

// A lazy mount becomes a plain one in two changes, to its directory and to its record. The record names the new
// directory first, so that the next daemon can tell which of the two it finds after a crash.

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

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

// completeIfFree fully extracts the mount, unless a step uses it meanwhile or there is no room.
func (m *mount) completeIfFree(ctx context.Context, isIdle bool) {
	s, _ := stateOf(m.record)
	if s.stored() == nil || ctx.Err() != nil {
		return
	}
	err := m.complete(ctx, *s.stored(), isIdle)
	if err == nil {
		bklog.G(ctx).Infof("cache mount %s is a native directory", s.stored().Name)
	} else if ctx.Err() == nil && !errors.Is(err, errInUse) {
		bklog.G(ctx).Warnf("cache mount %s still depends on its cache: %v", s.stored().Name, err)
		_ = m.ifUnused(ctx, func() error {
			m.seed.unmount(ctx)
			return nil
		})
	}
}

// complete extracts the whole mount into a sibling of its directory, and then swaps the two directories. An idle
// daemon syncs first, so that a power cut does not cost a mount that was on disk.
func (m *mount) complete(ctx context.Context, stored storedmount.Stored, isIdle bool) (err error) {
	if isIdle { // idle work is often interrupted, and the chunk cache keeps what has arrived by then
		err = m.manager.Lazy.FetchStored(ctx, stored)
	} else {
		err = m.manager.Lazy.CheckRoomFor(ctx, stored)
	}
	if err != nil {
		return err
	}
	var taken *treeSnapshot
	err = m.ifUnused(ctx, func() (err error) {
		if err := m.loadSeed(ctx, nil); err != nil || m.seed == nil {
			return cmp.Or(err, errInUse) // it is no longer lazy
		}
		if taken, err = m.beginSnapshot(ctx); err == nil && taken.Tree == nil {
			taken.Tree, err = m.scan(ctx, stored.Name)
		}
		return err
	})
	if err != nil {
		return err
	}
	defer taken.close()
	return m.extractBeside(ctx, taken.Tree, func(swap func() error) error {
		if isIdle {
			if err := m.manager.Journal.Sync(); err != nil {
				return err
			}
		}
		return m.ifUnused(ctx, func() error {
			if !m.usage().isUndisturbed(taken.usage) || m.seed == nil {
				return errInUse
			} else if isIdle {
				return swap()
			}
			written, err := m.manager.Journal.Begin(m.record.ID())
			if err != nil {
				return err
			}
			defer written()
			return swap()
		})
	})
}

// extractBeside extracts a tree, and then calls commit. With the mount's lock, commit can swap the result in.
func (m *mount) extractBeside(ctx context.Context, tree *storedmount.Tree, commit func(swap func() error) error) (err error) {
	dir, err := m.directory(ctx)
	if err != nil {
		return err
	}
	sibling, err := os.MkdirTemp(filepath.Dir(dir.path), filepath.Base(dir.path)+siblingSuffix)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(sibling)) }()
	known, damage, err := storedmount.Extract(ctx, tree, sibling, m.manager.Blobs.BulkSource)
	if err != nil {
		return err
	} else if damage.Files > 0 {
		return damage.Cause()
	}
	return commit(func() error {
		if err := m.checkExists(ctx); err != nil {
			return err
		}
		s, _ := stateOf(m.record)
		m.dropSeed(ctx)
		if err := m.swap(dir, sibling, s); err != nil {
			return err
		}
		m.known, m.ages = known, ages{} // all files have new change times
		m.manager.noteWay(*s.stored(), layer.Native)
		return nil
	})
}

// siblingSuffix follows the name of a mount's directory in the names of those that it is extracted to.
const siblingSuffix = ".complete"

// swap exchanges the mount's directory with its sibling.
func (m *mount) swap(dir directory, sibling string, s state) error {
	var complete unix.Stat_t
	if err := unix.Lstat(sibling, &complete); err != nil {
		return os.NewSyscallError("lstat", err)
	}
	s.Swap = complete.Ino
	if err := m.saveState(s); err != nil {
		return err
	}
	err := unix.Renameat2(unix.AT_FDCWD, sibling, unix.AT_FDCWD, dir.path, unix.RENAME_EXCHANGE)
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

// finishSwaps repairs the mounts whose extraction a crash has interrupted.
func (m *Manager) finishSwaps(ctx context.Context) {
	for _, mount := range m.allMounts(ctx) {
		if s, isSet := stateOf(mount.record); isSet {
			if err := mount.finishSwap(ctx, s); err != nil {
				bklog.G(ctx).Warnf("cache mount %s may be dropped: %v", mount.label(), err)
			}
		}
	}
}

func (m *mount) finishSwap(ctx context.Context, s state) error {
	dir, err := m.directory(ctx)
	if err != nil {
		return err
	} else if s.Swap != 0 {
		err = m.recordSwap(dir, s)
	}
	names, listErr := os.ReadDir(filepath.Dir(dir.path))
	for _, name := range names {
		if path := filepath.Join(filepath.Dir(dir.path), name.Name()); strings.HasPrefix(path, dir.path+siblingSuffix) {
			err = errors.Join(err, os.RemoveAll(path))
		}
	}
	return errors.Join(err, listErr)
}
