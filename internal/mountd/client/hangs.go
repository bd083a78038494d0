package client

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
)

// hungAfter is how long the server may take over a request that it answers from memory. Tests shorten it.
var hungAfter = time.Minute

// exitWait is how long a killed server gets to exit, both before and after its connections are aborted.
const exitWait = 2 * time.Second

// watchMounts kills the server if one of its mounts stops answering. The kernel passes each statfs to the server.
func (p *process) watchMounts(patience time.Duration) {
	for ticks := time.Tick(patience / 6); ; {
		select {
		case <-p.ended:
			return
		case <-ticks:
		}
		for dir := range p.mounted.Range {
			timeout := time.AfterFunc(patience, p.killAsHung)
			_ = unix.Statfs(dir, &unix.Statfs_t{}) // any answer will do
			timeout.Stop()
		}
	}
}

func (p *process) killAsHung() {
	if !p.hasEnded() {
		logrus.Error("the FUSE server has stopped answering, and is killed")
		p.kill()
	}
}

// kill returns once the server's death has been reported. A thread that is stuck in the kernel survives SIGKILL and
// keeps the FUSE connections open, so that their readers would wait for ever.
func (p *process) kill() {
	p.isKilled.Store(true)
	_ = p.command.Process.Kill()
	if p.endsWithin(exitWait) {
		return
	}
	for dir := range p.mounted.Range {
		if err := abort(dir); err != nil {
			logrus.Errorf("the FUSE connection at %s cannot be aborted: %v", dir, err)
		}
	}
	if !p.endsWithin(exitWait) {
		p.end(errors.New("it was killed, but is stuck in the kernel"))
	}
}

func (p *process) endsWithin(limit time.Duration) bool {
	select {
	case <-p.ended:
		return true
	case <-time.After(limit):
		return false
	}
}

// abort fails all requests to the FUSE mount at dir, and leaves the mount in place. It sends no request itself.
func abort(dir string) error {
	// A forced unmount aborts the connection first, and then fails because of this descriptor.
	root, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(root)
	err = unix.Unmount(dir, unix.MNT_FORCE|unix.UMOUNT_NOFOLLOW)
	if err == nil || errors.Is(err, unix.EBUSY) {
		return nil
	}
	// Older kernels refuse that in a user namespace. They let the mount's owner write to its control file.
	parent, parentErr := filepath.EvalSymlinks(filepath.Dir(dir))
	mounts, tableErr := mountinfo.GetMounts(mountinfo.FSTypeFilter(fuseType))
	err = errors.Join(err, parentErr, tableErr)
	for _, m := range mounts { // the topmost mount comes last
		if m.Mountpoint == filepath.Join(parent, filepath.Base(dir)) {
			err = os.WriteFile(fmt.Sprintf("/sys/fs/fuse/connections/%d/abort", m.Minor), []byte("1"), 0o200)
		}
	}
	return err
}
