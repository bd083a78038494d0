package client

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// Instance identifies one run of the server process. An overlay that was mounted during one run does not work in the
// next.
type Instance struct{ process *process }

// Check returns an error if the server has died, even if that happened just now. It never waits for a live server.
// Failed reads need no such check, because the server reports each failure before the read returns.
func (i Instance) Check() *layer.Error {
	if i.process.isAlive() {
		return nil
	}
	i.process.kill()
	return i.process.death
}

// newLockFile creates a new lock file in place of the old one, which a dying server may still have locked.
func newLockFile(stateDir string) (*os.File, error) {
	path := filepath.Join(stateDir, "mounts.lock")
	if err := os.RemoveAll(path); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
}

// isAlive asks the kernel whether the server still holds its lock. The server must have answered a call before.
//
// A dying process loses first its POSIX locks and then its FUSE connections, and wait(2) reports its exit only after
// that. So while the lock is held, no reader can have seen a dead mount.
func (p *process) isAlive() (isLocked bool) {
	file, err := p.lock.SyscallConn()
	if err != nil || p.isKilled.Load() {
		return false
	}
	_ = file.Control(func(fd uintptr) { // the file is closed once the server has ended
		holder := unix.Flock_t{Type: unix.F_WRLCK}
		isLocked = unix.FcntlFlock(fd, unix.F_GETLK, &holder) == nil && holder.Type != unix.F_UNLCK
	})
	return isLocked
}

// Guard returns a check that fails if the server has died with layers mounted since Guard was called. The check is
// needed because not every reader gets an error. If overlayfs cannot read a directory's attributes, it assumes that
// the directory is not opaque, and shows the files that the directory should hide.
func (c *Client) Guard() (check func() error) {
	before := c.lastLost.Load()
	return func() error {
		c.AwaitDeathReport()
		if lost := c.lastLost.Load(); lost != before {
			return lost.death
		}
		return nil
	}
}

// AwaitDeathReport returns at once if the server is alive, and otherwise waits until its death has been reported.
func (c *Client) AwaitDeathReport() {
	p := c.latest()
	for range p.mounted.Range {
		if !p.hasEnded() {
			_ = Instance{p}.Check()
		}
		return
	}
}
