package server

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// writeFiles copies everything below a directory to the destination, using all cores. This is faster than reading the
// files through FUSE.
func (srv *server) writeFiles(ctx context.Context, request protocol.WriteRequest) error {
	l, err := srv.selectFiles(ctx, request.Files)
	if err != nil {
		return err
	}
	files, top := l.selected, request.Files.Selection.Path
	needsBuildKit := func(file fs.Selected) bool { return !isCopyable(file) }
	if len(files) == 0 || files[0].Name != top || slices.ContainsFunc(files[1:], needsBuildKit) {
		return errors.New("not all of its files are plain")
	}
	dest, err := os.Open(request.Dest)
	if err != nil {
		return err
	}
	defer dest.Close()
	w, files := fileWriter{int(dest.Fd()), strings.TrimSuffix(top, "/") + "/", request.Owner}, files[1:]
	dirs := slices.DeleteFunc(slices.Clone(files), func(file fs.Selected) bool { return !isDirectory(file) })
	fs.FetchAll(files)
	for _, dir := range dirs {
		if err := unix.Mkdirat(w.dest, w.nameOf(dir), 0o700); err != nil {
			return &os.PathError{Op: "mkdir", Path: dir.Name, Err: err}
		}
	}
	if err := inBatches(ctx, files, func(i int, buffer []byte) error { return w.create(files[i], buffer) }); err != nil {
		return srv.readFailed(request.Files.Chain, err)
	}
	return inBatches(ctx, dirs, func(i int, _ []byte) error { return w.setAttributes(dirs[i]) })
}

// isCopyable reports whether writeFiles can create the file. Hard links are left to BuildKit, because their other
// names may be anywhere in the tree.
func isCopyable(file fs.Selected) bool { return file.IsPlain && !file.IsLinked }

func isDirectory(file fs.Selected) bool { return file.Mode&unix.S_IFMT == unix.S_IFDIR }

// fileWriter creates files under dest. It never follows a symlink, because every parent is a directory that
// writeFiles has just created.
type fileWriter struct {
	dest   int
	prefix string
	owner  *protocol.Owner
}

func (w fileWriter) nameOf(file fs.Selected) string { return file.Name[len(w.prefix):] }

func (w fileWriter) create(file fs.Selected, buffer []byte) (err error) {
	switch file.Mode & unix.S_IFMT {
	case unix.S_IFLNK:
		if err = unix.Symlinkat(file.Target, w.dest, w.nameOf(file)); err == nil {
			return w.setAttributes(file)
		}
	case unix.S_IFREG:
		err = w.createRegular(file, buffer)
	}
	if err != nil {
		return &os.PathError{Op: "create", Path: file.Name, Err: err}
	}
	return nil
}

// createRegular sets the owner and the mode through the open file, which saves looking its path up.
func (w fileWriter) createRegular(file fs.Selected, buffer []byte) error {
	fd, err := unix.Openat(w.dest, w.nameOf(file), unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	owner := w.ownerOf(file)
	return errors.Join(
		copyContent(descriptor(fd), file, buffer), unix.Fchown(fd, int(owner.UID), int(owner.GID)),
		unix.Fchmod(fd, file.Mode&0o7777), unix.Close(fd), w.setTimes(file))
}

func (w fileWriter) ownerOf(file fs.Selected) protocol.Owner {
	if w.owner != nil {
		return *w.owner
	}
	return protocol.Owner{UID: file.UID, GID: file.GID}
}

func (w fileWriter) setTimes(file fs.Selected) error {
	times := []unix.Timespec{unix.NsecToTimespec(file.AccessTime.UnixNano()), unix.NsecToTimespec(file.ModTime.UnixNano())}
	return unix.UtimesNanoAt(w.dest, w.nameOf(file), times, unix.AT_SYMLINK_NOFOLLOW)
}

// setAttributes sets a file's owner, mode and times. The owner comes first, because chown clears the set-ID bits.
func (w fileWriter) setAttributes(file fs.Selected) error {
	name, owner := w.nameOf(file), w.ownerOf(file)
	err := unix.Fchownat(w.dest, name, int(owner.UID), int(owner.GID), unix.AT_SYMLINK_NOFOLLOW)
	if err == nil && file.Mode&unix.S_IFMT != unix.S_IFLNK {
		err = unix.Fchmodat(w.dest, name, file.Mode&0o7777, 0)
	}
	if err == nil {
		err = w.setTimes(file)
	}
	if err != nil {
		return &os.PathError{Op: "set the attributes of", Path: file.Name, Err: err}
	}
	return nil
}
