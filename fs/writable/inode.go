// Package writable serves a tree of files through FUSE, as a filesystem that can be changed like a directory on disk.
//
// All names and attributes are in memory. A file's content is a list of extents. Each lies either in a chunk of a pack,
// which is fetched when it is read, or in one local file, to which every write is appended. So a write fetches nothing,
// and leaves the rest of its file where it is.
//
// As with package fs, serve from a process that does not use the mount.
package writable

import (
	"cmp"
	"iter"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/index"
)

// Inode is a file of any type. Hard links share one Inode.
type Inode struct {
	Number uint64
	// Mode has the type and the permissions, as in stat(2).
	Mode, UID, GID uint32
	// Links counts the file's names, as in stat(2).
	Links uint32
	// Device is the number of a device file.
	Device                      uint32
	Modified, Accessed, Changed Time
	// Used is when the file was last opened or changed, in Unix seconds. Unlike the other times, no program can set it.
	Used int64

	// Size and Extents are those of a regular file. The extents are sorted, and whatever lies between them is a hole.
	Size    int64
	Extents []Extent
	// Children are sorted by name, except while the directory is mounted.
	Children []Entry
	Target   string        // of a symlink
	Xattrs   []index.Xattr // sorted by name

	node *node // set while the kernel knows the file
}

// Entry is a name in a directory.
type Entry struct {
	Name string
	*Inode
	// cookie is the entry's position for readdir. It lasts while other entries come and go.
	cookie uint64
}

// Time is a file's time. Unlike a count of nanoseconds, it reaches beyond the year 2262.
type Time struct {
	Seconds int64
	Nanos   uint32
}

// TimeOf converts t.
func TimeOf(t time.Time) Time { return Time{t.Unix(), uint32(t.Nanosecond())} }

// Compare orders two times.
func (t Time) Compare(other Time) int {
	return cmp.Or(cmp.Compare(t.Seconds, other.Seconds), cmp.Compare(t.Nanos, other.Nanos))
}

// Type returns the S_IFMT bits of the mode.
func (f *Inode) Type() uint32 { return f.Mode & unix.S_IFMT }

// IsDir reports whether f is a directory.
func (f *Inode) IsDir() bool { return f.Type() == unix.S_IFDIR }

// All yields f and every name below it, parents first. The path of f is ".".
func (f *Inode) All() iter.Seq2[string, *Inode] {
	return func(yield func(string, *Inode) bool) { _ = yield(".", f) && f.yieldChildren("", yield) }
}

func (f *Inode) yieldChildren(prefix string, yield func(string, *Inode) bool) bool {
	for _, child := range f.Children {
		if child.Inode == nil { // removed from a mounted directory
			continue
		}
		path := prefix + child.Name
		if !yield(path, child.Inode) || len(child.Children) > 0 && !child.yieldChildren(path+"/", yield) {
			return false
		}
	}
	return true
}

// Files is like All, but yields a file with several names only once.
func (f *Inode) Files() iter.Seq2[string, *Inode] {
	return func(yield func(string, *Inode) bool) {
		seen := map[*Inode]bool{}
		for path, file := range f.All() {
			if file.isFirstName(seen) && !yield(path, file) {
				return
			}
		}
	}
}

// Inodes is like Files, without the cost of the paths.
func (f *Inode) Inodes() iter.Seq[*Inode] {
	return func(yield func(*Inode) bool) { f.yieldInodes(map[*Inode]bool{}, yield) }
}

func (f *Inode) yieldInodes(seen map[*Inode]bool, yield func(*Inode) bool) bool {
	if f == nil || !f.isFirstName(seen) {
		return true
	} else if !yield(f) {
		return false
	}
	return !slices.ContainsFunc(f.Children, func(child Entry) bool { return !child.yieldInodes(seen, yield) })
}

// isFirstName reports whether a walk meets the file for the first time.
func (f *Inode) isFirstName(seen map[*Inode]bool) bool {
	if f.Links <= 1 || f.IsDir() {
		return true
	}
	wasSeen := seen[f]
	seen[f] = true
	return !wasSeen
}
