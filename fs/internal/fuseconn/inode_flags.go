package fuseconn

import (
	"encoding/binary"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// fsGetXattr is FS_IOC_FSGETXATTR, which reads 28 bytes. The direction bits differ between architectures, so
// they are copied from FS_IOC_GETFLAGS.
const fsGetXattr = unix.FS_IOC_GETFLAGS&0xe000_0000 | 28<<16 | 'X'<<8 | 31

// InodeFlags are the flags that lsattr shows.
type InodeFlags uint32

// InodeFlagsOf returns the flags that lsattr would show for a file extracted into dir. The result includes
// no flag that overlayfs would set on the new file in a copy-up.
func InodeFlagsOf(dir string) InodeFlags {
	const compressed, extents, noCopyOnWrite = 0x4, 0x8_0000, 0x80_0000
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	flags, _ := unix.IoctlGetUint32(fd, unix.FS_IOC_GETFLAGS) // zero if the filesystem does not support flags
	return InodeFlags(flags) & (compressed | extents | noCopyOnWrite)
}

// Answer answers the queries for inode flags that lsattr makes, and that overlayfs makes once for each copy-up.
func (flags InodeFlags) Answer(in *fuse.IoctlIn, reply []byte) fuse.Status {
	clear(reply)
	switch {
	case in.Cmd == unix.FS_IOC_GETFLAGS && len(reply) >= 4:
		binary.NativeEndian.PutUint32(reply, uint32(flags))
	case in.Cmd == fsGetXattr: // reply with zeros: no project ID and no hints
	default:
		return fuse.Status(unix.ENOTTY)
	}
	return fuse.OK
}
