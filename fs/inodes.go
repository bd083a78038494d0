package fs

import (
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// inodesTaken lists the numbers of this process's mounts, in order. They are used again, or
// a server that lives long would run out of those that fit 32 bits.
var inodesTaken struct {
	sync.Mutex
	ranges []inodeRange
}

type inodeRange struct{ start, end uint64 }

// reserveInodes returns the first of count numbers that no other mount of this process
// has, nor any file on the disk that holds dir. overlayfs passes each layer's numbers on,
// and BuildKit takes two files with one number for hard links, whatever their devices.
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
