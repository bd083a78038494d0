package fuseconn

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Mount makes a mount in which the kernel checks permissions, and returns its device. It needs root, if only in a
// user namespace.
func Mount(dir string, flags uintptr) (device int, err error) {
	device, err = unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return 0, &os.PathError{Op: "open", Path: "/dev/fuse", Err: err}
	}
	settings := fmt.Sprintf("fd=%d,rootmode=%o,user_id=0,group_id=%d,max_read=%d,allow_other,default_permissions",
		device, unix.S_IFDIR, os.Getegid(), MaxTransfer)
	if err := unix.Mount("lazylayer", dir, "fuse.lazylayer", flags, settings); err != nil {
		return 0, errors.Join(err, unix.Close(device))
	}
	return device, nil
}
