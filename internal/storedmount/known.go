package storedmount

// This file recognizes the files on disk whose contents are already stored.

import (
	"maps"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/writable"
)

// Known says where the contents of files on disk are stored, so that the files need not be read again. It may be nil.
type Known struct {
	packs []Pack
	files map[stamp]knownFile
}

type knownFile struct {
	extents []writable.Extent
	used    int64
}

func newKnown(packs []Pack) *Known { return &Known{packs, map[stamp]knownFile{}} }

// Clone returns a copy that can be changed while k is in use.
func (k *Known) Clone() *Known {
	if k == nil {
		return nil
	}
	return &Known{k.packs, maps.Clone(k.files)}
}

func (k *Known) add(s stamp, f *writable.Inode) {
	// A time without nanoseconds may come from a filesystem whose times are too coarse to show a change.
	if f.Type() == unix.S_IFREG && s.changed.Nanos != 0 && !slices.ContainsFunc(f.Extents, isLocal) {
		k.files[s] = knownFile{f.Extents, f.Used}
	}
}

// apply gives the known files of a scanned tree their stored extents, if those are in the tree's packs.
func (k *Known) apply(t *Tree, isUsable func(pack int) bool) {
	if k == nil {
		return
	}
	numbers := make([]int, len(k.packs))
	for i, pack := range k.packs {
		numbers[i] = slices.IndexFunc(t.Packs, func(p Pack) bool { return p.Digest == pack.Digest })
	}
	isLost := func(e writable.Extent) bool { return numbers[e.Pack] < 0 || !isUsable(numbers[e.Pack]) }
	for f := range t.Root.Inodes() {
		known, ok := k.files[stampOf(f)]
		if !ok {
			continue
		}
		f.Used = max(known.used, usedByReading(f))
		if !slices.ContainsFunc(known.extents, isLost) {
			f.Extents = slices.Clone(known.extents)
			for i, e := range f.Extents {
				f.Extents[i].Pack = int32(numbers[e.Pack])
			}
		}
	}
}

// usedByReading returns the time of the last read of a file on disk, or zero if its access time was only set.
func usedByReading(f *writable.Inode) int64 {
	if f.Accessed.Compare(f.Changed) < 0 {
		return 0
	}
	return f.Accessed.Seconds
}

// stamp changes whenever the content of a file on disk does.
type stamp struct {
	inode   uint64
	size    int64
	changed writable.Time
}

func stampOf(f *writable.Inode) stamp { return stamp{f.Number, f.Size, f.Changed} }

func stampOnDisk(stat *unix.Stat_t) stamp {
	return stamp{stat.Ino, stat.Size, writable.TimeOf(time.Unix(stat.Ctim.Unix()))}
}

func hasStamp(file *os.File, s stamp) bool {
	var stat unix.Stat_t
	return unix.Fstat(int(file.Fd()), &stat) == nil && stampOnDisk(&stat) == s
}

func timeOf(t unix.StatxTimestamp) writable.Time { return writable.Time{Seconds: t.Sec, Nanos: t.Nsec} }

// ShowsAllWrites reports whether every write to a file in dir changes its stamp. On other filesystems, such as tmpfs, a
// write through a shared memory map may not.
func ShowsAllWrites(dir string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(dir, &stat) == nil &&
		slices.Contains([]int64{unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC}, stat.Type)
}
