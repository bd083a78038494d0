package client

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const (
	fuseDevice = "/dev/fuse"
	fuseType   = "fuse.lazylayer"
)

// Probe briefly mounts FUSE under dir, and returns the reason if that fails.
func Probe(dir string) error {
	device, err := unix.Open(fuseDevice, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: fuseDevice, Err: err}
	}
	defer unix.Close(device)
	target, err := os.MkdirTemp(dir, "fuse-probe-")
	if err != nil {
		return err
	}
	defer os.Remove(target)
	options := fmt.Sprintf("fd=%d,rootmode=%o,user_id=%d,group_id=%d,allow_other",
		device, unix.S_IFDIR, os.Geteuid(), os.Getegid())
	if err := unix.Mount("lazylayer", target, fuseType, unix.MS_RDONLY, options); err != nil {
		return fmt.Errorf("mounting %s was refused: %w", fuseDevice, err)
	}
	return detach(target)
}

// detach unmounts whatever is at dir. It sends no request to the FUSE server, which may be dead.
func detach(dir string) error {
	for {
		err := unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
		if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
			return nil
		}
		if err != nil {
			return &os.PathError{Op: "unmount", Path: dir, Err: err}
		}
	}
}

// detachAll unmounts our mounts under root, in parallel because each unmount waits for the kernel. It also removes
// the mount points, so that an overlay that refers to one fails instead of seeing an empty layer.
func detachAll(root string) error {
	root, err := filepath.EvalSymlinks(root)
	if err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(root))
	errs := make([]error, len(mounts))
	var group sync.WaitGroup
	for i, m := range mounts {
		if m.FSType == fuseType {
			group.Go(func() {
				errs[i] = detach(m.Mountpoint)
				if errs[i] == nil {
					_ = os.Remove(m.Mountpoint)
				}
			})
		}
	}
	group.Wait()
	return errors.Join(err, errors.Join(errs...))
}

// isMountPoint relies on cached attributes, so it costs no call to the server.
func isMountPoint(dir string) bool {
	var self, parent unix.Stat_t
	return unix.Lstat(dir, &self) == nil && unix.Stat(filepath.Dir(dir), &parent) == nil && self.Dev != parent.Dev
}
