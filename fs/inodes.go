package fs

import (
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

var inodesTaken atomic.Uint64

// reserveInodes returns the first of count numbers that no other mount of this process
// has, nor any file on the disk that holds dir. overlayfs passes each layer's numbers on,
// and BuildKit takes two files with one number for hard links, whatever their devices.
func reserveInodes(dir string, count int) uint64 {
	return pastDisksInodes(filepath.Dir(dir)) + inodesTaken.Add(uint64(count)) - uint64(count)
}

// pastDisksInodes stays within 32 bits where it can, since old programs cannot stat a file beyond.
func pastDisksInodes(dir string) uint64 {
	const roomToGrow, farOff = 1 << 31, 1 << 48
	var disk unix.Statfs_t
	if unix.Statfs(dir, &disk) != nil {
		return farOff
	}
	switch disk.Type {
	case unix.EXT4_SUPER_MAGIC:
		return max(roomToGrow, 2*disk.Files)
	case unix.XFS_SUPER_MAGIC: // a number is a place on the disk, in 256 bytes or more, rounded up to twice that at most
		return max(roomToGrow, disk.Blocks*uint64(disk.Bsize)/64)
	}
	return farOff
}
