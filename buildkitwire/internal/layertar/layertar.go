// Package layertar writes the tar of a step's layer, with the same bytes as BuildKit's overlay differ.
//
// That differ resolves each file's path five times, twice through an overlay. Most files are in directories that the step
// has added, where there is nothing to compare. This package writes their ordinary files itself, and leaves every other
// entry to BuildKit's and containerd's code.
package layertar

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/archive"
	"github.com/containerd/continuity/fs"
	"github.com/moby/buildkit/util/overlay"
	"golang.org/x/sys/unix"
)

// Write writes the changes that an overlayfs directory makes to the lower mounts.
func Write(ctx context.Context, dest io.Writer, upperDir string, lower []mount.Mount) error {
	empty, err := os.MkdirTemp("", "lazylayer")
	if err != nil {
		return err
	}
	defer os.Remove(empty)
	// An overlay hides the directory's whiteouts. It needs two layers, and must not claim the directory for itself.
	view := mount.Mount{Type: "overlay", Source: "overlay", Options: []string{"lowerdir=" + upperDir + ":" + empty, "index=off"}}
	return mount.WithTempMount(ctx, lower, func(lowerRoot string) error {
		return mount.WithTempMount(ctx, []mount.Mount{view}, func(viewRoot string) error {
			return WriteMounted(ctx, dest, upperDir, viewRoot, lowerRoot)
		})
	})
}

// WriteMounted is like Write. viewRoot shows upperDir without its whiteouts.
func WriteMounted(ctx context.Context, dest io.Writer, upperDir, viewRoot, lowerRoot string) error {
	w := &writer{ctx: ctx, upperDir: upperDir, shared: sharedStream{dest: dest}, own: tar.NewWriter(dest)}
	w.stock, w.buffer = archive.NewChangeWriter(&w.shared, viewRoot), make([]byte, 256<<10)
	if err := overlay.Changes(ctx, w.change, upperDir, viewRoot, lowerRoot); err != nil {
		return err
	}
	return w.stock.Close()
}

// writer has two tar writers on one stream.
type writer struct {
	ctx      context.Context
	upperDir string
	stock    *archive.ChangeWriter
	shared   sharedStream
	own      *tar.Writer
	buffer   []byte
}

func (w *writer) change(kind fs.ChangeKind, name string, info os.FileInfo, err error) error {
	if err := w.stock.HandleChange(kind, name, info, err); err != nil || kind != fs.ChangeKindAdd || !info.IsDir() {
		return err
	}
	// Below an opaque directory, BuildKit walks the view, and would take SkipDir for the end of that walk.
	if onDisk, err := os.Lstat(w.upperDir + name); err != nil || !os.SameFile(onDisk, info) {
		return err
	}
	if err := w.addContents(name); err != nil {
		return err
	}
	return filepath.SkipDir
}

func (w *writer) addContents(name string) error {
	dir, err := os.Open(w.upperDir + name)
	if err != nil {
		return err
	}
	defer dir.Close()
	if _, err := unix.Fgetxattr(int(dir.Fd()), "trusted.overlay.redirect", nil); err == nil {
		return errors.New("a directory was renamed, and its files are in a lower layer")
	}
	entries, err := dir.ReadDir(0)
	slices.SortFunc(entries, func(a, b os.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	for _, entry := range entries {
		if err := errors.Join(err, context.Cause(w.ctx)); err != nil {
			return err
		}
		child, isWritten := name+"/"+entry.Name(), false
		if entry.Type().IsRegular() {
			isWritten, err = w.addFile(int(dir.Fd()), entry.Name(), child)
		}
		if err == nil && !isWritten {
			err = w.addOther(child)
		}
	}
	return err
}

func (w *writer) addOther(name string) error {
	info, err := os.Lstat(w.upperDir + name)
	if err != nil {
		return err
	} else if info.Mode()&os.ModeCharDevice != 0 && info.Sys().(*syscall.Stat_t).Rdev == 0 {
		return nil // a whiteout that hides nothing
	}
	if err := w.stock.HandleChange(fs.ChangeKindAdd, name, info, nil); err != nil || !info.IsDir() {
		return err
	}
	return w.addContents(name)
}

// addFile writes a regular file, unless it has other names or extended attributes.
func (w *writer) addFile(dir int, base, name string) (isWritten bool, _ error) {
	fd, err := unix.Openat(dir, base, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NOATIME|unix.O_CLOEXEC, 0)
	if err != nil {
		return false, nil // containerd then tries
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if size, err := unix.Flistxattr(fd, nil); size > 0 || err != nil || unix.Fstat(fd, &stat) != nil || stat.Nlink > 1 {
		return false, nil
	}
	if err := w.shared.pad(); err != nil {
		return false, err
	}
	err = w.own.WriteHeader(&tar.Header{
		Format: tar.FormatPAX, Typeflag: tar.TypeReg, Name: name[1:], Size: stat.Size, ModTime: time.Unix(stat.Mtim.Sec, 0),
		Mode: int64(stat.Mode & 0o7777), Uid: int(stat.Uid), Gid: int(stat.Gid),
	})
	for rest := stat.Size; rest > 0 && err == nil; {
		var n int
		if n, err = unix.Read(fd, w.buffer[:min(rest, int64(len(w.buffer)))]); err == nil && n == 0 {
			err = io.ErrUnexpectedEOF
		} else if err == nil {
			_, err = w.own.Write(w.buffer[:n])
		}
		rest -= int64(n)
	}
	return true, errors.Join(err, w.own.Flush())
}

// sharedStream is what containerd writes to. containerd pads a file only when it begins the next entry, which may be too late.
type sharedStream struct {
	dest    io.Writer
	written int64
	// padded counts the bytes of padding that containerd is still to write, but that dest has already.
	padded int
}

func (s *sharedStream) Write(p []byte) (int, error) {
	skipped := min(s.padded, len(p))
	s.padded, s.written = s.padded-skipped, s.written+int64(len(p)-skipped)
	n, err := s.dest.Write(p[skipped:])
	return skipped + n, err
}

func (s *sharedStream) pad() error {
	const blockSize = 512
	missing := int(-s.written & (blockSize - 1))
	s.padded, s.written = s.padded+missing, s.written+int64(missing)
	_, err := s.dest.Write(make([]byte, missing))
	return err
}
