package unpack

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff/apply"
	"github.com/containerd/containerd/v2/core/mount"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sys/unix"
)

// upperDir returns where a new snapshot's own files go, or "".
func upperDir(mounts []mount.Mount) string {
	if len(mounts) != 1 {
		return ""
	}
	if mounts[0].Type == "bind" { // a base layer
		return mounts[0].Source
	}
	for _, option := range mounts[0].Options {
		if dir, ok := strings.CutPrefix(option, "upperdir="); ok {
			return dir
		}
	}
	return ""
}

// commit fills a snapshot that is not mounted. After an error, it must be emptied.
func (s *staged) commit(ctx context.Context, mounts []mount.Mount, upper string) error {
	skeleton := ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayer, Size: int64(len(s.skeleton))}
	if _, err := apply.NewFileSystemApplier(blobInMemory{bytes.NewReader(s.skeleton)}).Apply(ctx, skeleton, mounts); err != nil {
		return err
	}
	return moveFiles(s.dir, upper, "/")
}

// moveFiles leaves each directory as the skeleton made it.
func moveFiles(staging, upper, name string) error {
	from, to := filepath.Join(staging, name), filepath.Join(upper, name)
	var stat unix.Stat_t
	if unix.Lstat(to, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return fmt.Errorf("%.200q is no directory in the layers below", name)
	}
	if _, err := unix.Lgetxattr(to, "system.posix_acl_default", nil); err == nil {
		return fmt.Errorf("files in %.200q inherit an ACL", name)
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
			err = moveFiles(staging, upper, filepath.Join(name, entry))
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
