package server

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// streamSlots limits how many layers are streamed at once. This bounds memory, since each decoder uses up to about 10
// MiB, and leaves some registry connections free for the reads of running steps.
var streamSlots = semaphore.NewWeighted(int64(min(max(runtime.NumCPU(), 8), 12)))

// tarFile holds a streamed layer. It has no name until its snapshot is mounted,
// so a download that fails or is killed leaves nothing behind.
type tarFile struct{ *os.File }

// stream opens a streamed layer. It verifies and reuses the tar that an earlier run left, or else downloads and
// decompresses the blob.
func stream(ctx context.Context, l layer.Layer, source protocol.BlobSource, stateDir string) (*fs.Layer, *tarFile, error) {
	if err := streamSlots.Acquire(ctx, 1); err != nil {
		return nil, nil, err
	}
	defer streamSlots.Release(1)
	if file, err := os.Open(l.Tar); err == nil {
		opened, err := fs.ReopenLayer(l.Blob.String(), l.DiffID, file)
		if err == nil {
			return opened, &tarFile{file}, nil
		}
		logrus.WithError(errors.Join(err, file.Close(), os.Remove(l.Tar))).Warn("a streamed layer is damaged, and is made again")
	}
	// Unlike a scratch file, an O_TMPFILE file can be given a name later.
	file, err := os.OpenFile(stateDir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return nil, nil, err
	}
	blob, err := source.ReadWhole(ctx, l.Size())
	if err != nil {
		return nil, nil, errors.Join(fmt.Errorf("layer %s: %w", l.Blob, err), file.Close())
	}
	defer blob.Close()
	opened, err := fs.StreamLayer(l.Blob.String(), blob, l.DiffID, file)
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return opened, &tarFile{file}, nil
}

// linkAt links the tar into the file system at path, so that it need not be recreated after a restart. Any other file
// at path is removed, because it has not been verified and an export would read it.
func (t *tarFile) linkAt(path string) error {
	own, err := t.Stat()
	if there, _ := os.Stat(path); err != nil || os.SameFile(own, there) {
		return err
	}
	if err := errors.Join(os.RemoveAll(path), os.MkdirAll(filepath.Dir(path), 0o700)); err != nil {
		return err
	}
	unnamed := fmt.Sprintf("/proc/self/fd/%d", t.Fd())
	if err := unix.Linkat(unix.AT_FDCWD, unnamed, unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW); err != nil {
		logrus.WithError(err).Warn("a streamed layer will be made again after a restart")
	}
	return nil
}
