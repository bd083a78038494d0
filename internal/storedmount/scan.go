package storedmount

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/containerd/continuity/sysx"
	"golang.org/x/sys/unix"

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

// localFile is a regular file on disk.
type localFile struct {
	path  string
	stamp stamp
	// overlayXattrs lists the file's overlayfs attributes, which Scan left out.
	overlayXattrs []string
	// hidesSameSize is set if the file hides a lower file of the same size, and so may be overlayfs's copy of
	// that file.
	hidesSameSize bool
}

// stamp changes whenever a file's content does.
type stamp struct {
	inode            uint64
	size, changeTime int64
}

// isReliable is false if the filesystem's times may be too coarse to show a change.
func (s stamp) isReliable() bool { return s.changeTime%int64(time.Second) != 0 }

// ShowsAllWrites reports whether every write to a file in dir changes its stamp. On other filesystems, such as tmpfs, a
// write through a shared memory map may not.
func ShowsAllWrites(dir string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(dir, &stat) == nil &&
		slices.Contains([]int64{unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC}, stat.Type)
}

func stampOf(stat *unix.Stat_t) stamp { return stamp{stat.Ino, stat.Size, stat.Ctim.Nano()} }

// Scan lists a directory, which must not change during the scan. It reads no content.
func Scan(ctx context.Context, dir string) (*File, error) { return ScanOverlay(ctx, dir, "", nil) }

// ScanOverlay lists what an overlay would show with dir as its upper directory and lower beneath it. The result
// shares lower's files.
func ScanOverlay(ctx context.Context, dir, xattrPrefix string, lower *File) (*File, error) {
	s := scanner{ctx: ctx, top: dir, overlay: xattrPrefix, links: map[uint64]uint32{}}
	root, err := s.file(dir, "", lower)
	if err != nil {
		return nil, err
	}
	if names, _ := root.Usage(); names > maxNames {
		return nil, errTooManyNames
	}
	return root, nil
}

var errTooManyNames = fmt.Errorf("it has more than %d files", maxNames)

type scanner struct {
	ctx     context.Context
	top     string
	overlay string
	names   int
	links   map[uint64]uint32 // by inode
}

// file scans one file. It returns nil for a whiteout or a socket, which are not listed.
func (s *scanner) file(path, name string, lower *File) (*File, error) {
	s.names++
	if s.names > maxNames+1 {
		return nil, errTooManyNames
	} else if len(path)-len(s.top) > maxPathLength+1 {
		return nil, fmt.Errorf("a path in it has more than %d bytes", maxPathLength)
	}
	var stat unix.Stat_t
	if err := unix.Lstat(path, &stat); err != nil {
		return nil, &os.PathError{Op: "lstat", Path: path, Err: err}
	}
	f := &File{Entry: index.Entry{Name: name, Mode: stat.Mode & 0o7777, UID: stat.Uid, GID: stat.Gid}}
	f.ModTime, f.AccessTime, f.changeTime = stat.Mtim.Nano(), stat.Atim.Nano(), stat.Ctim.Nano()
	overlays, isOpaque, err := s.readXattrs(path, f)
	if err != nil {
		return nil, err
	}
	switch kind := stat.Mode & unix.S_IFMT; {
	case kind == unix.S_IFDIR:
		f.Type = tar.TypeDir
		if lower != nil && !isOpaque {
			f.Children = lower.Children
		}
		err = s.addChildren(path, f)
	case kind == unix.S_IFREG:
		f.Type, f.Size = tar.TypeReg, stat.Size
		f.local = &localFile{path, stampOf(&stat), overlays, lower != nil && lower.Size == stat.Size}
		if stat.Nlink > 1 {
			// Start above maxNames, so that these numbers cannot collide with those from a listing.
			f.Link = cmp.Or(s.links[stat.Ino], uint32(maxNames+1+len(s.links)))
			s.links[stat.Ino] = f.Link
		}
	case kind == unix.S_IFLNK:
		f.Type = tar.TypeSymlink
		f.LinkName, err = os.Readlink(path)
	case kind == unix.S_IFIFO:
		f.Type = tar.TypeFifo
	case kind == unix.S_IFSOCK, kind == unix.S_IFCHR && stat.Rdev == 0 && s.overlay != "":
		return nil, nil
	default:
		err = fmt.Errorf("it holds the device %q, which cannot be stored", path[len(s.top):])
	}
	return f, err
}

// addChildren merges the files on disk into dir's children, replacing lower files of the same name.
func (s *scanner) addChildren(path string, dir *File) error {
	opened, err := openWithoutAtime(path)
	if err != nil {
		return err
	}
	names, err := opened.Readdirnames(0)
	if err := errors.Join(err, opened.Close(), context.Cause(s.ctx)); err != nil {
		return err
	}
	slices.Sort(names)
	below := dir.Children
	dir.Children = make([]*File, 0, max(len(names), len(below)))
	for _, name := range names {
		at, isBelow := slices.BinarySearchFunc(below, name, compareName)
		dir.Children, below = append(dir.Children, below[:at]...), below[at:]
		var hidden *File
		if isBelow {
			hidden, below = below[0], below[1:]
		}
		child, err := s.file(path+"/"+name, name, hidden)
		if err != nil {
			return err
		} else if child != nil {
			dir.Children = append(dir.Children, child)
		}
	}
	dir.Children = append(dir.Children, below...)
	return nil
}

func compareName(f *File, name string) int { return strings.Compare(f.Name, name) }

func (s *scanner) readXattrs(path string, f *File) (overlays []string, isOpaque bool, _ error) {
	names, err := sysx.LListxattr(path)
	if errors.Is(err, unix.ENOTSUP) {
		return nil, false, nil
	}
	slices.Sort(names)
	for _, name := range names {
		if !isStoredXattr(name) {
			continue
		}
		value, err := sysx.LGetxattr(path, name)
		if err != nil {
			return nil, false, &os.PathError{Op: "getxattr", Path: path, Err: err}
		}
		if rest, isOverlays := strings.CutPrefix(name, s.overlay); isOverlays && s.overlay != "" {
			overlays, isOpaque = append(overlays, name), isOpaque || rest == "opaque" && string(value) == "y"
			escaped, isEscaped := strings.CutPrefix(rest, overlayfs.Escape) // a step's own attributes
			if !isEscaped {
				continue
			}
			name = s.overlay + escaped
		}
		f.Xattrs = append(f.Xattrs, index.Xattr{Name: name, Value: string(value)})
	}
	return overlays, isOpaque, os.NewSyscallError("listxattr", err)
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

// openWithoutAtime opens a file without changing its access time, which records when a step last used the file.
func openWithoutAtime(path string) (*os.File, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NOFOLLOW|unix.O_NOATIME, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}
