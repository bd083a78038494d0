package inputs

// This file reads a layer that is a directory on disk.

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const (
	// maxHashedBytes limits the wait for one layer. Its smallest files are hashed first.
	maxHashedBytes = 256 << 20
	// minBackdating is how much older than its last change a file must be to count as copied with its time. Only
	// such a file is worth hashing: any other gets a new time whenever its step runs again.
	minBackdating = 20 * time.Millisecond
	// whiteoutPrefix is how fuse-overlayfs marks a deleted name where it cannot create a device.
	whiteoutPrefix = ".wh."
	opaqueWhiteout = ".wh..wh..opq"
	// programBit is flipped in the content of an executable file, because a copy of a file keeps its mode.
	programBit = 2
)

// Directory is one layer of an overlay, or a whole filesystem.
type Directory struct {
	Path string
	// Layer becomes the Layer of the regular files.
	Layer string
	// OpaqueXattrs are the attributes that make a directory hide the ones below it.
	OpaqueXattrs []string
	// IsHashed asks for hashes of the files, by which they are recognized in other layers.
	IsHashed bool
	// HasOnlyCopies says that no command has written to the directory, so that even files with new times are hashed.
	HasOnlyCopies bool
}

type directoryReader struct {
	Directory
	ctx    context.Context
	toHash []fileOnDisk
	linked map[uint64]*File // the first name of each inode that has several
}

type fileOnDisk struct {
	*File
	path string
	size int64
}

// On returns what an overlay shows of the directory on top of lower, which may be nil.
func (d Directory) On(ctx context.Context, lower *File) (*File, error) {
	r := directoryReader{Directory: d, ctx: ctx, linked: map[uint64]*File{}}
	root, err := r.read(d.Path, "", lower)
	if err != nil {
		return nil, err
	}
	return root, r.hashFiles()
}

// read returns nil for a whiteout.
func (r *directoryReader) read(path, name string, lower *File) (_ *File, err error) {
	var stat unix.Stat_t
	if err := unix.Lstat(path, &stat); err != nil {
		return nil, &os.PathError{Op: "lstat", Path: path, Err: err}
	}
	f := &File{Name: name, Type: stat.Mode & unix.S_IFMT, Time: stat.Mtim.Sec}
	switch f.Type {
	case unix.S_IFDIR:
		err = r.readChildren(path, f, lower)
	case unix.S_IFLNK:
		f.Target, err = os.Readlink(path)
	case unix.S_IFREG:
		f.Layer, f.isProgram, f.isOnlyName = r.Layer, stat.Mode&0o111 != 0, true
		if first := r.linked[stat.Ino]; first != nil {
			first.isOnlyName, f.isOnlyName = false, false
		} else if stat.Nlink > 1 {
			r.linked[stat.Ino] = f
		}
		if r.IsHashed && (r.HasOnlyCopies || stat.Ctim.Nano()-stat.Mtim.Nano() > int64(minBackdating)) {
			r.toHash = append(r.toHash, fileOnDisk{f, path, stat.Size})
		}
	case unix.S_IFCHR:
		if stat.Rdev == 0 {
			return nil, nil
		}
	}
	f.finish()
	return f, err
}

func (r *directoryReader) readChildren(path string, dir, lower *File) error {
	opened, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOATIME, 0)
	if err != nil {
		return err
	}
	names, err := opened.Readdirnames(0)
	if err := errors.Join(err, opened.Close(), context.Cause(r.ctx)); err != nil {
		return err
	}
	if lower != nil && r.isOpaque(path, names) {
		lower = nil
	}
	hidden := map[string]bool{}
	for _, name := range names {
		name, isWhiteout := strings.CutPrefix(name, whiteoutPrefix)
		hidden[name] = true
		if isWhiteout {
			continue
		}
		child, err := r.read(path+"/"+name, name, lower.child(name))
		if err != nil {
			return err
		} else if child != nil {
			dir.children = append(dir.children, child)
		}
	}
	if lower != nil {
		for _, child := range lower.children {
			if !hidden[child.Name] {
				dir.children = append(dir.children, child)
			}
		}
	}
	slices.SortFunc(dir.children, func(a, b *File) int { return strings.Compare(a.Name, b.Name) })
	return nil
}

func (r *directoryReader) isOpaque(path string, names []string) bool {
	return slices.Contains(names, opaqueWhiteout) || slices.ContainsFunc(r.OpaqueXattrs, func(name string) bool {
		var value [1]byte
		_, err := unix.Lgetxattr(path, name, value[:])
		return err == nil && value[0] == 'y'
	})
}

func (r *directoryReader) hashFiles() error {
	slices.SortStableFunc(r.toHash, func(a, b fileOnDisk) int { return cmp.Compare(a.size, b.size) })
	room := int64(maxHashedBytes)
	files := slices.DeleteFunc(r.toHash, func(f fileOnDisk) bool {
		room -= f.size
		return room < 0
	})
	group, ctx := errgroup.WithContext(r.ctx)
	workers := runtime.GOMAXPROCS(0)
	for first := range min(workers, len(files)) {
		group.Go(func() (err error) {
			buffer := make([]byte, 64<<10)
			for i := first; i < len(files) && err == nil; i += workers {
				err = errors.Join(context.Cause(ctx), files[i].hash(buffer))
			}
			return err
		})
	}
	return group.Wait()
}

func (f fileOnDisk) hash(buffer []byte) error {
	file, err := os.OpenFile(f.path, os.O_RDONLY|unix.O_NOATIME, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	sum := sha256.New()
	_, err = io.CopyBuffer(sum, struct{ io.Reader }{file}, buffer) // a file's WriteTo would allocate each time
	f.content = shorten(sum.Sum(nil))
	if f.isProgram {
		f.content ^= programBit
	}
	return err
}
