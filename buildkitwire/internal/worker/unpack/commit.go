package unpack

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff/apply"
	"github.com/containerd/containerd/v2/core/mount"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// upperDir returns where a new snapshot's own files go, or "".
func upperDir(mounts []mount.Mount) string {
	if len(mounts) != 1 {
		return ""
	}
	return snapshot.UpperDir(mounts[0])
}

// commit moves the staged layer into a snapshot, which must not be mounted. After an error, the caller must empty the
// snapshot.
func (s *staged) commit(ctx context.Context, mounts []mount.Mount, upper string) error {
	lowers := snapshot.LowerDirs(mounts[0])
	var skeleton bytes.Buffer
	writer, whole := tar.NewWriter(&skeleton), map[string]bool{}
	for _, header := range s.skeleton {
		if whole[path.Dir(header.Name)] {
			whole[header.Name] = true
			continue
		}
		if dir := s.directories[header.Name]; dir != nil && !dir.needsLowerLayers && !anyHas(lowers, header.Name) {
			whole[header.Name] = true
		}
		if err := writer.WriteHeader(&header); err != nil {
			return err
		}
	}
	if err := writer.Close(); err != nil {
		return err
	}
	desc := ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayer}
	stock := apply.NewFileSystemApplier(blobInMemory{bytes.NewReader(skeleton.Bytes())})
	if _, err := stock.Apply(ctx, desc, mounts); err != nil {
		return err
	}
	return move(s.dir, upper, "/", whole)
}

func anyHas(lowers []string, name string) bool {
	return slices.ContainsFunc(lowers, func(lower string) bool {
		_, err := os.Lstat(filepath.Join(lower, name))
		return !errors.Is(err, os.ErrNotExist)
	})
}

// move moves the staged files under name into upper. Directories stay as the skeleton created them, except for those
// in whole. No lower layer has those, so each is replaced by its staged directory in one rename.
func move(staging, upper, name string, whole map[string]bool) error {
	from, to := filepath.Join(staging, name), filepath.Join(upper, name)
	var stat unix.Stat_t
	if unix.Lstat(to, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return fmt.Errorf("%.200q is no directory in the layers below", name)
	}
	if _, err := unix.Lgetxattr(to, "system.posix_acl_default", nil); err == nil {
		return fmt.Errorf("files in %.200q inherit an ACL", name)
	}
	if whole[name] {
		return os.NewSyscallError("rename", unix.Rename(from, to))
	}
	dir, err := os.Open(from)
	if err != nil {
		return err
	}
	defer dir.Close()
	target, err := os.Open(to)
	if err != nil {
		return err
	}
	defer target.Close()
	entries, err := dir.ReadDir(0)
	for i := 0; i < len(entries) && err == nil; i++ {
		if entry := entries[i].Name(); entries[i].IsDir() {
			err = move(staging, upper, filepath.Join(name, entry), whole)
		} else {
			err = os.NewSyscallError("renameat", unix.Renameat(int(dir.Fd()), entry, int(target.Fd()), entry))
		}
	}
	if err != nil {
		return err
	}
	return unix.UtimesNano(to, []unix.Timespec{stat.Atim, stat.Mtim})
}

// empty undoes a commit.
func empty(upper string) error {
	entries, err := os.ReadDir(upper)
	for _, entry := range entries {
		err = errors.Join(err, os.RemoveAll(filepath.Join(upper, entry.Name())))
	}
	return err
}

type blobInMemory struct{ *bytes.Reader }

func (b blobInMemory) ReaderAt(context.Context, ocispec.Descriptor) (content.ReaderAt, error) {
	return b, nil
}

func (blobInMemory) Close() error { return nil }
