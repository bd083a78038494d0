package storedmount

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/index"
)

// parallelPacks is how many packs are extracted at once, so that a large pack does not wait for the small ones.
const parallelPacks = 3

type target struct {
	path string
	*File
}

// Extract writes a tree into dir, which must be empty. A file that Scan found on disk is hard-linked instead of
// copied. After an error, dir may hold unverified bytes.
func Extract(ctx context.Context, root *File, dir string, packs []Pack, sources Sources) (Known, error) {
	var all []target
	var links [][2]string
	firstNames, wanted, needed := map[uint32]string{}, map[Place][]target{}, map[Blob]int{}
	for name, f := range root.All() {
		t := target{filepath.Join(dir, name), f}
		if first, isLink := firstNames[f.Link]; isLink && f.Link != 0 {
			links = append(links, [2]string{first, t.path})
			continue
		}
		all, firstNames[f.Link] = append(all, t), t.path
		if f.hasContent() && f.local == nil {
			wanted[f.Place] = append(wanted[f.Place], t)
			needed[packs[slices.IndexFunc(packs, func(p Pack) bool { return p.Digest == f.Place.Pack })].Blob]++
		} else if f != root {
			if err := errors.Join(context.Cause(ctx), t.create()); err != nil {
				return nil, err
			}
		}
	}
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(parallelPacks)
	for pack, count := range needed {
		group.Go(func() error { return extractPack(groupCtx, pack, sources, wanted, count) })
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	for _, link := range links {
		if err := os.Link(link[0], link[1]); err != nil {
			return nil, err
		}
	}
	known := Known{}
	for _, t := range slices.Backward(all) { // children first, so that they do not inherit a directory's default ACL
		if err := errors.Join(context.Cause(ctx), SetAttributes(t.path, t.File)); err != nil {
			return nil, err
		}
		var stat unix.Stat_t
		if t.Place != (Place{}) && unix.Lstat(t.path, &stat) == nil {
			known.add(stampOf(&stat), t.Place)
		}
	}
	return known, nil
}

// create makes a file that needs no content from a pack.
func (t target) create() error {
	switch {
	case t.isDirectory():
		return os.Mkdir(t.path, 0o700)
	case t.Type == tar.TypeSymlink:
		return os.Symlink(t.LinkName, t.path)
	case t.Type == tar.TypeFifo:
		return os.NewSyscallError("mkfifo", unix.Mkfifo(t.path, 0o600))
	case t.local == nil:
		return os.WriteFile(t.path, nil, 0o600)
	}
	err := os.Link(t.local.path, t.path)
	for _, name := range t.local.overlayXattrs {
		err = errors.Join(err, os.NewSyscallError("removexattr", unix.Lremovexattr(t.path, name)))
	}
	return err
}

func extractPack(ctx context.Context, pack Blob, sources Sources, wanted map[Place][]target, count int) error {
	buffer := make([]byte, 256<<10)
	err := readPack(ctx, pack, sources, func(number int, size int64, content io.Reader) error {
		targets := wanted[Place{pack.Digest, number}]
		for i, t := range targets {
			if t.Size != size {
				return nil
			}
			if i > 0 {
				first, err := os.Open(targets[0].path)
				if err != nil {
					return err
				}
				content = first
			}
			if err := writeFile(t.path, content, buffer); err != nil {
				return err
			}
			count--
		}
		return nil
	})
	if err == nil && count > 0 {
		return errNotInPack(pack)
	}
	return err
}

func errNotInPack(pack Blob) error {
	return fmt.Errorf("its listing is %w: pack %s lacks a file, or has it in another size", index.ErrCorrupt, pack.Digest)
}

// writeFile writes content to a new file. It closes content if content is an *os.File.
func writeFile(path string, content io.Reader, buffer []byte) error {
	if source, ok := content.(*os.File); ok {
		defer source.Close()
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.CopyBuffer(struct{ io.Writer }{file}, content, buffer) // hide ReadFrom, which would allocate for each file
	return errors.Join(err, file.Close())
}

// SetAttributes gives path the owner, the mode, the extended attributes and the times of f.
func SetAttributes(path string, f *File) error {
	err := unix.Lchown(path, int(f.UID), int(f.GID))
	for i := 0; err == nil && i < len(f.Xattrs); i++ {
		err = unix.Lsetxattr(path, f.Xattrs[i].Name, []byte(f.Xattrs[i].Value), 0)
	}
	if err == nil && f.Type != tar.TypeSymlink {
		err = unix.Chmod(path, f.Mode)
	}
	if err == nil {
		times := []unix.Timespec{unix.NsecToTimespec(f.AccessTime), unix.NsecToTimespec(f.ModTime)}
		err = unix.UtimesNanoAt(unix.AT_FDCWD, path, times, unix.AT_SYMLINK_NOFOLLOW)
	}
	if err != nil {
		return &os.PathError{Op: "setting the attributes of", Path: path, Err: err}
	}
	return nil
}
