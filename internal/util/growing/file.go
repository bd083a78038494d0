// Package growing lets any number of readers follow a file that is still being written. They never block the writer.
package growing

import (
	"context"
	"io"
	"os"
	"sync"
)

// File tracks how much of a file has been written. The writer calls Begin, Grow and End, and writes the bytes itself.
type File struct {
	mu       sync.Mutex
	changed  chan struct{} // is closed and replaced at each change
	file     *os.File
	size     int64
	hasEnded bool
	err      error
}

// New returns a File on which readers can wait before the file exists.
func New() *File { return &File{changed: make(chan struct{})} }

func (f *File) change(apply func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.hasEnded {
		apply()
		close(f.changed)
		f.changed = make(chan struct{})
	}
}

// Begin takes ownership of the file that readers will read.
func (f *File) Begin(file *os.File) { f.change(func() { f.file = file }) }

// Grow tells the readers that n more bytes have been written.
func (f *File) Grow(n int) { f.change(func() { f.size += int64(n) }) }

// End marks the file as complete if err is nil, and as failed otherwise. Only the first call has an effect.
func (f *File) End(err error) { f.change(func() { f.hasEnded, f.err = true, err }) }

// Close makes all further reads fail.
func (f *File) Close() error {
	f.End(os.ErrClosed)
	return f.file.Close()
}

// IsComplete reports whether the file has ended without an error.
func (f *File) IsComplete() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.hasEnded && f.err == nil
}

// Await waits until the file is larger than size or has ended, and returns its current size.
func (f *File) Await(ctx context.Context, size int64) (int64, error) {
	for {
		f.mu.Lock()
		grown, hasEnded, err, changed := f.size, f.hasEnded, f.err, f.changed
		f.mu.Unlock()
		if grown > size || hasEnded {
			return grown, err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return 0, context.Cause(ctx)
		}
	}
}

// ReadAt reads bytes that Await has reported.
func (f *File) ReadAt(dest []byte, offset int64) (int, error) { return f.file.ReadAt(dest, offset) }

// Reader returns a reader that waits for bytes that have not been written yet. It returns io.EOF only if the file was
// completed.
func (f *File) Reader(ctx context.Context) io.Reader { return &reader{ctx: ctx, file: f} }

type reader struct {
	ctx    context.Context
	file   *File
	offset int64
}

func (r *reader) Read(dest []byte) (int, error) {
	size, err := r.file.Await(r.ctx, r.offset)
	if err != nil {
		return 0, err
	} else if size == r.offset {
		return 0, io.EOF
	}
	n, err := r.file.ReadAt(dest[:min(int64(len(dest)), size-r.offset)], r.offset)
	r.offset += int64(n)
	return n, err
}
