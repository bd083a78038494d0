package storedmount

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/continuity/sysx"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/util/overlayfs"
)

// isStoredXattr reports whether an attribute is stored. Security labels such as SELinux's are not, because they
// are specific to the machine.
func isStoredXattr(name string) bool {
	isOfStoredKind := name == "security.capability" || strings.HasPrefix(name, "system.posix_acl_") ||
		strings.HasPrefix(name, "user.") || strings.HasPrefix(name, "trusted.")
	return isOfStoredKind && !strings.ContainsRune(name, 0)
}

func sortXattrs(f *writable.Inode) {
	slices.SortFunc(f.Xattrs, func(a, b index.Xattr) int { return strings.Compare(a.Name, b.Name) })
}

// Scan lists a directory. It reads no content, and leaves out a file that is removed meanwhile.
func Scan(ctx context.Context, dir string) (*Tree, error) { return ScanUpper(ctx, dir, "", &Tree{}) }

// ScanUpper lists what an overlay would show with dir as its upper directory and lower beneath it. The result takes
// over lower's files.
func ScanUpper(ctx context.Context, dir, xattrPrefix string, lower *Tree) (*Tree, error) {
	s := scanner{ctx: ctx, top: dir, overlay: xattrPrefix, linked: map[uint64]*writable.Inode{}}
	tree := *lower
	var err error
	tree.dir = dir
	tree.Root, err = s.file(unix.AT_FDCWD, dir, dir, lower.Root)
	tree.births = s.births
	return &tree, err
}

type scanner struct {
	ctx     context.Context
	top     string
	overlay string
	names   int
	births  []int64
	linked  map[uint64]*writable.Inode // by number
}

// file scans the file with a name in the open directory parent. It returns nil for a whiteout.
func (s *scanner) file(parent int, name, path string, lower *writable.Inode) (*writable.Inode, error) {
	s.names++
	if s.names > maxNames+1 {
		return nil, errTooManyNames
	} else if len(path)-len(s.top) > maxPathLength+1 {
		return nil, errLongPath
	}
	var stat unix.Statx_t
	if err := unix.Statx(parent, name, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &stat); err != nil {
		return nil, &os.PathError{Op: "lstat", Path: path, Err: err}
	} else if f := s.linked[stat.Ino]; f != nil {
		return f, nil
	}
	f := &writable.Inode{
		Number: stat.Ino, Mode: uint32(stat.Mode), UID: stat.Uid, GID: stat.Gid, Links: stat.Nlink,
		Device:   uint32(unix.Mkdev(stat.Rdev_major, stat.Rdev_minor)),
		Modified: timeOf(stat.Mtime), Accessed: timeOf(stat.Atime), Changed: timeOf(stat.Ctime),
	}
	s.births = append(s.births, nanosOf(timeOf(stat.Btime)))
	f.Used = max(f.Changed.Seconds, usedByReading(f))
	isOpaque, err := s.readXattrs(path, f)
	switch {
	case err != nil:
	case f.IsDir():
		if lower != nil && !isOpaque {
			f.Children = lower.Children
		}
		return f, s.addChildren(parent, name, path, f)
	case f.Type() == unix.S_IFREG:
		f.Size = int64(stat.Size)
		f.Extents, err = extentsOnDisk(path, f.Size, stat.Blocks)
	case f.Type() == unix.S_IFLNK:
		f.Target, err = os.Readlink(path)
	case f.Type() == unix.S_IFCHR && f.Device == 0 && s.overlay != "":
		return nil, nil
	}
	if err == nil && f.Links > 1 {
		s.linked[f.Number] = f
	}
	return f, err
}

// extentsOnDisk returns the parts of a regular file that are no holes.
func extentsOnDisk(path string, size int64, blocks uint64) (all []writable.Extent, _ error) {
	const largestWithoutHoles = 4096
	if size == 0 {
		return nil, nil
	} else if size <= largestWithoutHoles && blocks > 0 {
		return []writable.Extent{{Size: size, Pack: writable.Local}}, nil
	}
	file, err := openWithoutAtime(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	for end := int64(0); end < size; {
		start, err := file.Seek(end, unix.SEEK_DATA)
		if err == nil {
			end, err = file.Seek(start, unix.SEEK_HOLE)
		}
		if errors.Is(err, unix.ENXIO) || start >= size {
			break
		} else if err != nil {
			return nil, err
		}
		all = append(all, writable.Extent{Offset: start, Size: min(end, size) - start, At: start, Pack: writable.Local})
	}
	return all, nil
}

// addChildren merges the files on disk into dir's children, replacing lower files of the same name.
func (s *scanner) addChildren(parent int, name, path string, dir *writable.Inode) error {
	fd, err := unix.Openat(parent, name, readWithoutAtime|unix.O_DIRECTORY, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: path, Err: err}
	}
	opened := os.NewFile(uintptr(fd), path)
	defer opened.Close()
	names, err := opened.Readdirnames(0)
	if err := errors.Join(err, context.Cause(s.ctx)); err != nil {
		return err
	}
	slices.Sort(names)
	below := dir.Children
	dir.Children = make([]writable.Entry, 0, max(len(names), len(below)))
	for _, name := range names {
		at, isBelow := slices.BinarySearchFunc(below, name, CompareName)
		dir.Children, below = append(dir.Children, below[:at]...), below[at:]
		var hidden *writable.Inode
		if isBelow {
			hidden, below = below[0].Inode, below[1:]
		}
		child, err := s.file(fd, name, path+"/"+name, hidden)
		if err != nil && !isReplaced(err) {
			return err
		} else if err == nil && child != nil {
			dir.Children = append(dir.Children, writable.Entry{Name: name, Inode: child})
		}
	}
	dir.Children = append(dir.Children, below...)
	return nil
}

// CompareName is for a binary search among a directory's children.
func CompareName(e writable.Entry, name string) int { return strings.Compare(e.Name, name) }

func (s *scanner) readXattrs(path string, f *writable.Inode) (isOpaque bool, _ error) {
	names, err := sysx.LListxattr(path)
	if errors.Is(err, unix.ENOTSUP) {
		return false, nil
	}
	for _, name := range names {
		if !isStoredXattr(name) {
			continue
		}
		value, err := sysx.LGetxattr(path, name)
		if err != nil {
			return false, &os.PathError{Op: "getxattr", Path: path, Err: err}
		}
		if rest, isOverlays := strings.CutPrefix(name, s.overlay); isOverlays && s.overlay != "" {
			isOpaque = isOpaque || rest == "opaque" && string(value) == "y"
			escaped, isEscaped := strings.CutPrefix(rest, overlayfs.Escape) // a step's own attributes
			if !isEscaped {
				continue
			}
			name = s.overlay + escaped
		}
		f.Xattrs = append(f.Xattrs, index.Xattr{Name: name, Value: string(value)})
	}
	sortXattrs(f)
	return isOpaque, os.NewSyscallError("listxattr", err)
}

// RemoveXattrs removes the extended attributes that a scan would store.
func RemoveXattrs(path string) error {
	names, err := sysx.LListxattr(path)
	if errors.Is(err, unix.ENOTSUP) {
		return nil
	}
	for _, name := range names {
		if isStoredXattr(name) {
			err = errors.Join(err, unix.Lremovexattr(path, name))
		}
	}
	return err
}

// readWithoutAtime leaves the access time alone, which records when a step last used the file. It does not block on a
// FIFO that a running step has put in a file's place.
const readWithoutAtime = unix.O_RDONLY | unix.O_CLOEXEC | unix.O_NOFOLLOW | unix.O_NOATIME | unix.O_NONBLOCK

func openWithoutAtime(path string) (*os.File, error) {
	fd, err := unix.Open(path, readWithoutAtime, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_NOATIME) // or os.NewFile would try to poll it
	return os.NewFile(uintptr(fd), path), nil
}

// LeaveOutUnfinished removes the files of a scanned tree that have changed since a given time and are still open for
// writing. It returns their number.
func (t *Tree) LeaveOutUnfinished(since writable.Time) int {
	return t.remove(func(path string, f *writable.Inode) bool {
		if f.Type() != unix.S_IFREG || f.Changed.Compare(since) < 0 {
			return false
		}
		file, err := openWithoutAtime(filepath.Join(t.dir, path))
		if err != nil {
			return true
		}
		defer file.Close()
		_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK) // refused while anyone may write to the file
		return err != nil
	})
}
