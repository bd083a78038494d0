package client

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// Instance is one run of the server. An overlay that was mounted during one is
// useless in the next.
type Instance struct{ process *process }

// Check returns nil unless the server has died, even just now. It does not wait for one
// that lives. Failed reads need no such call: they are reported before they return.
func (i Instance) Check() *layer.Error {
	if i.process.isAlive() {
		return nil
	}
	i.process.kill()
	return i.process.death
}

// newLockFile replaces the last one, whose server may still be dying.
func newLockFile(stateDir string) (*os.File, error) {
	path := filepath.Join(stateDir, "mounts.lock")
	if err := os.RemoveAll(path); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
}

// isAlive asks the kernel whether a server that has answered a call still holds its lock. A dying
// process loses its POSIX locks before its FUSE connections, and can be waited for only after both.
// So while the lock is held, no reader has seen a dead mount.
func (p *process) isAlive() (isLocked bool) {
	file, err := p.lock.SyscallConn()
	if err != nil {
		return false
	}
	_ = file.Control(func(fd uintptr) { // the file is closed once the server has ended
		holder := unix.Flock_t{Type: unix.F_WRLCK}
		isLocked = unix.FcntlFlock(fd, unix.F_GETLK, &holder) == nil && holder.Type != unix.F_UNLCK
	})
	return isLocked
}

// Guard returns a check that fails if the server has died since, with layers mounted.
// Not every reader notices: overlayfs takes a directory whose attributes it cannot
// read for one that is not opaque, and shows what that was meant to hide.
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

// AwaitDeathReport returns once any death of the server has been reported.
func (c *Client) AwaitDeathReport() {
	c.mu.Lock()
	p := c.current
	c.mu.Unlock()
	for range p.mounted.Range {
		if !p.hasEnded() {
			_ = Instance{p}.Check()
		}
		return
	}
}
