package server

// This file reads the contents of many files, on all cores.

import (
	"context"
	"errors"
	"io"
	"os"
	"runtime"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
)

// contentBufferSize is large enough for a whole chunk. A chunk that is read whole is not kept in memory.
const contentBufferSize = 512 << 10

// inBatches calls do with each file's position, in parallel. Adjacent files go to the same worker, because they tend to
// share a chunk and a directory.
func inBatches(ctx context.Context, files []fs.Selected, do func(i int, buffer []byte) error) error {
	const maxFiles, maxBytes = 256, 4 << 20
	type batch struct{ start, end int }
	batches, start, size := make(chan batch, len(files)), 0, int64(0)
	for i, file := range files {
		size += file.Size
		if end := i + 1; end == len(files) || end-start == maxFiles || size >= maxBytes {
			batches <- batch{start, end}
			start, size = end, 0
		}
	}
	close(batches)
	workers, ctx := errgroup.WithContext(ctx)
	for range min(runtime.GOMAXPROCS(0)-spareThreads, len(batches), 8) {
		workers.Go(func() error {
			buffer := make([]byte, contentBufferSize)
			for b := range batches {
				for i := b.start; i < b.end; i++ {
					if err := errors.Join(context.Cause(ctx), do(i, buffer)); err != nil {
						return err
					}
				}
			}
			return nil
		})
	}
	return workers.Wait()
}

// copyContent writes a plain file's content to dest. The kernel copies from one file on disk to another, or shares their blocks.
func copyContent(dest io.Writer, file fs.Selected, buffer []byte) error {
	path := file.PathOnDisk()
	if path == "" || file.Size == 0 {
		return file.CopyTo(dest, buffer)
	}
	source, err := unix.Open(path, unix.O_RDONLY|unix.O_NOATIME|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: file.Name, Err: err}
	}
	defer unix.Close(source)
	for rest := file.Size; rest > 0; {
		var n int
		if fd, isFile := dest.(descriptor); isFile {
			n, err = unix.CopyFileRange(source, nil, int(fd), nil, int(min(rest, 1<<30)), 0)
		} else if n, err = unix.Read(source, buffer[:min(rest, int64(len(buffer)))]); err == nil {
			_, err = dest.Write(buffer[:n])
		}
		if err == nil && n == 0 {
			err = io.ErrUnexpectedEOF
		}
		if err != nil && !errors.Is(err, unix.EINTR) {
			return &os.PathError{Op: "read", Path: file.Name, Err: err}
		}
		rest -= int64(max(n, 0))
	}
	return nil
}

// descriptor writes to a raw file descriptor. This avoids the system calls with which os.File would add each file to
// the poller.
type descriptor int

func (d descriptor) Write(p []byte) (written int, err error) {
	for n := 0; written < len(p) && (err == nil || errors.Is(err, unix.EINTR)); written += max(n, 0) {
		n, err = unix.Write(int(d), p[written:])
	}
	return written, err
}
