package cachemounts

// A lazy mount becomes a plain one in two changes, to its directory and to its record. The record names the new
// directory first, so that the next daemon can tell which of the two it finds after a crash.

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/moby/buildkit/util/bklog"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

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
