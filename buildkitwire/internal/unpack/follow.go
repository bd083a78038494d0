package unpack

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
	"golang.org/x/sys/unix"
)

// teeingStore lets a job follow BuildKit's download of its blob. A store shows nothing before the end.
type teeingStore struct {
	content.Store
	unpacker *unpacker
}

func (s teeingStore) Writer(ctx context.Context, opts ...content.WriterOpt) (content.Writer, error) {
	writer, err := s.Store.Writer(ctx, opts...)
	if err != nil {
		return nil, err
	}
	var settings content.WriterOpts
	for _, opt := range opts {
		_ = opt(&settings) // the store has taken them
	}
	if status, err := writer.Status(); err != nil || status.Offset > 0 {
		return writer, nil //nolint:nilerr // a resumed download is unpacked when it is done
	}
	waiting, ok := s.unpacker.awaited.LoadAndDelete(settings.Desc.Digest)
	if !ok {
		return writer, nil
	}
	file, err := os.OpenFile(s.unpacker.dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return writer, nil //nolint:nilerr // as above
	}
	copied := &spool{file: file}
	copied.changed.L = &copied.mu
	waiting.(chan *spool) <- copied
	return teeingWriter{writer, copied}, nil
}

type teeingWriter struct {
	content.Writer
	spool *spool
}

func (w teeingWriter) Write(p []byte) (int, error) {
	n, err := w.Writer.Write(p)
	w.spool.append(p[:n])
	return n, err
}

var errBrokeOff = errors.New("its download broke off")

func (w teeingWriter) Truncate(size int64) error {
	w.spool.end(errBrokeOff)
	return w.Writer.Truncate(size)
}

func (w teeingWriter) Commit(ctx context.Context, size int64, expected digest.Digest, opts ...content.Opt) error {
	err := w.Writer.Commit(ctx, size, expected, opts...)
	if err == nil {
		w.spool.end(io.EOF)
	}
	return err
}

func (w teeingWriter) Close() error {
	w.spool.end(errBrokeOff)
	return w.Writer.Close()
}

// spool is a copy of a download for one reader, who never holds it up. The reader
// gets to its end only if the blob matched its digest.
type spool struct {
	file *os.File
	read int64

	mu      sync.Mutex
	changed sync.Cond
	written int64
	err     error
}

func (s *spool) append(p []byte) {
	if _, err := s.file.Write(p); err != nil {
		s.end(err)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil {
		s.written += int64(len(p))
		s.changed.Signal()
	}
}

// end counts only the first time.
func (s *spool) end(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil {
		s.err = err
		s.changed.Signal()
	}
}

func (s *spool) Read(dest []byte) (int, error) {
	s.mu.Lock()
	for s.read == s.written && s.err == nil {
		s.changed.Wait()
	}
	available, err := s.written-s.read, s.err
	s.mu.Unlock()
	if available == 0 {
		return 0, err
	}
	n, err := s.file.ReadAt(dest[:min(int64(len(dest)), available)], s.read)
	s.read += int64(n)
	return n, err
}

func (s *spool) Close() error {
	s.end(os.ErrClosed)
	return s.file.Close()
}
