package unpack

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// followedStore lets a job read its blob while BuildKit is still downloading it. A plain content store exposes a blob
// only once it is complete.
type followedStore struct {
	content.Store
	unpacker *unpacker
}

func (s followedStore) Writer(ctx context.Context, opts ...content.WriterOpt) (content.Writer, error) {
	writer, err := s.Store.Writer(ctx, opts...)
	if err != nil {
		return nil, err
	}
	var settings content.WriterOpts
	for _, opt := range opts {
		_ = opt(&settings) // the store has already accepted these options
	}
	if status, err := writer.Status(); err != nil || status.Offset > 0 {
		return writer, nil //nolint:nilerr // a resumed download is unpacked when it is done
	}
	waiting, ok := s.unpacker.awaited.LoadAndDelete(settings.Desc.Digest)
	if !ok {
		return writer, nil
	}
	file, err := compat.OpenDownload(s.unpacker.workerDir, settings.Ref)
	if err != nil {
		return writer, nil //nolint:nilerr // as above
	}
	begun := &download{file: file}
	begun.changed.L = &begun.mu
	waiting <- begun
	return followedWriter{writer, begun}, nil
}

type followedWriter struct {
	content.Writer
	download *download
}

func (w followedWriter) Write(p []byte) (int, error) {
	n, err := w.Writer.Write(p)
	w.download.grow(n)
	return n, err
}

var errBrokeOff = errors.New("its download broke off")

func (w followedWriter) Truncate(size int64) error {
	w.download.end(errBrokeOff)
	return w.Writer.Truncate(size)
}

func (w followedWriter) Commit(ctx context.Context, size int64, expected digest.Digest, opts ...content.Opt) error {
	err := w.Writer.Commit(ctx, size, expected, opts...)
	if err == nil {
		w.download.end(io.EOF)
	}
	return err
}

func (w followedWriter) Close() error {
	w.download.end(errBrokeOff)
	return w.Writer.Close()
}

// download reads a file that is still being written. It has one reader, which never blocks the writer, and which gets
// io.EOF only if the blob matched its digest.
type download struct {
	file *os.File
	read int64

	mu      sync.Mutex
	changed sync.Cond
	written int64
	err     error
}

func (d *download) grow(by int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.err == nil {
		d.written += int64(by)
		d.changed.Signal()
	}
}

// end marks the download as complete or failed. Only the first call has an effect.
func (d *download) end(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.err == nil {
		d.err = err
		d.changed.Signal()
	}
}

func (d *download) Read(dest []byte) (int, error) {
	d.mu.Lock()
	for d.read == d.written && d.err == nil {
		d.changed.Wait()
	}
	available, err := d.written-d.read, d.err
	d.mu.Unlock()
	if available == 0 {
		return 0, err
	}
	n, err := d.file.ReadAt(dest[:min(int64(len(dest)), available)], d.read)
	d.read += int64(n)
	return n, err
}

func (d *download) Close() error {
	d.end(os.ErrClosed)
	return d.file.Close()
}
