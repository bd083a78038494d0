package writable

import (
	"cmp"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// reclaimAfter is how many bytes must be unused before they are given back to the disk. Freeing many small files
// together takes few system calls, and also frees the blocks that they share.
const reclaimAfter = 32 << 20

// localFile holds all that has been written. Its bytes never change, so a snapshot stays valid while it is pinned.
type localFile struct {
	*os.File
	end int64

	// checkpointEnd is where the file ended at the last checkpoint. The bytes before it are held until the next.
	checkpointEnd int64
	held          []Extent

	unused      []Extent
	unusedBytes int64 // since the last attempt to reclaim them
}

// append stores data, and returns its position.
func (l *localFile) append(data []byte) (at int64, err error) {
	at = l.end
	if _, err := l.WriteAt(data, at); err != nil {
		return 0, err
	}
	l.end += int64(len(data))
	return at, nil
}

// release notes that no file has the extents any more.
func (l *localFile) release(extents []Extent) {
	for _, e := range extents {
		if e.Pack == Local && e.At < l.checkpointEnd {
			l.held = append(l.held, e)
		} else if e.Pack == Local {
			l.unused = append(l.unused, e)
			l.unusedBytes += max(e.Size, blockSize)
		}
	}
	if l.unusedBytes >= reclaimAfter {
		l.reclaim()
	}
}

func (l *localFile) checkpoint() {
	held := l.held
	l.checkpointEnd, l.held = 0, nil
	l.release(held)
	l.checkpointEnd = l.end
}

// reclaim punches the unused extents out of the file, unless the file is pinned.
func (l *localFile) reclaim() {
	l.unusedBytes = 0
	fd := int(l.Fd())
	if len(l.unused) == 0 || unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) != nil {
		return
	}
	slices.SortFunc(l.unused, func(a, b Extent) int { return cmp.Compare(a.At, b.At) })
	for i := 0; i < len(l.unused); {
		start, end := l.unused[i].At, l.unused[i].At
		for ; i < len(l.unused) && l.unused[i].At == end; i++ {
			end += l.unused[i].Size
		}
		_ = unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, start, end-start) // a failure only wastes room
	}
	l.unused = nil
	_ = unix.Flock(fd, unix.LOCK_UN) // cannot fail for a lock that is held
}

// Pin opens a filesystem's local file, from any process. Until it is closed, it has the local extents of every snapshot
// that is taken meanwhile, and of the one from the last [Filesystem.Checkpoint].
func Pin(path string) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_SH); err != nil {
		_ = file.Close()
		return nil, os.NewSyscallError("flock", err)
	}
	return file, nil
}
