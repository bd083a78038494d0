package fs

import (
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// inodesTaken lists, in order, the ranges of inode numbers that this process's mounts use. Released ranges are
// reused, because a long-lived server would otherwise run out of numbers that fit in 32 bits.
var inodesTaken struct {
	sync.Mutex
	ranges []inodeRange
}

type inodeRange struct{ start, end uint64 }

// reserveInodes reserves count inode numbers and returns the first. No other mount of this process uses them,
// and no file on the disk that holds dir. This matters because overlayfs passes on each layer's inode numbers,
// and BuildKit treats two files with the same number as hard links, even on different devices.
func reserveInodes(dir string, count int) (first uint64, release func()) {
	first = pastDisksInodes(filepath.Dir(dir))
	inodesTaken.Lock()
	defer inodesTaken.Unlock()
	at := 0
	for ; at < len(inodesTaken.ranges) && inodesTaken.ranges[at].start < first+uint64(count); at++ {
		first = max(first, inodesTaken.ranges[at].end)
	}
	own := inodeRange{first, first + uint64(count)}
	inodesTaken.ranges = slices.Insert(inodesTaken.ranges, at, own)
	return first, func() {
		inodesTaken.Lock()
		defer inodesTaken.Unlock()
		inodesTaken.ranges = slices.DeleteFunc(inodesTaken.ranges, func(taken inodeRange) bool { return taken == own })
	}
}

// pastDisksInodes returns an inode number above all those of the disk that holds dir. It stays within 32 bits
// where it can, because old programs cannot stat a file with a larger number.
func pastDisksInodes(dir string) uint64 {
	const roomToGrow, farOff = 1 << 31, 1 << 48
	var disk unix.Statfs_t
	if unix.Statfs(dir, &disk) != nil {
		return farOff
	}
	switch disk.Type {
	case unix.EXT4_SUPER_MAGIC:
		return max(roomToGrow, 2*disk.Files)
	case unix.XFS_SUPER_MAGIC: // a number is a disk offset in units of 256 bytes or more, at most doubled by rounding
		return max(roomToGrow, disk.Blocks*uint64(disk.Bsize)/64)
	}
	return farOff
}
