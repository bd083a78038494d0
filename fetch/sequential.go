package fetch

import (
	"context"
	"io"
	"sync"
)

// Sequential is an io.ReaderAt for those who read a blob from front to back, in
// pieces of any size: they cost one range. Each jump costs another.
type Sequential struct {
	ctx    context.Context
	source Source
	size   int64

	mu       sync.Mutex
	body     io.ReadCloser
	position int64
}

// NewSequential makes no request until it is read.
func NewSequential(ctx context.Context, source Source, size int64) *Sequential {
	return &Sequential{ctx: ctx, source: source, size: size}
}

// Size is that of the blob.
func (s *Sequential) Size() int64 { return s.size }

// ReadAt implements io.ReaderAt.
func (s *Sequential) ReadAt(dest []byte, offset int64) (int, error) {
	if offset >= s.size {
		return 0, io.EOF
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.body == nil || offset != s.position {
		s.endRange()
		body, err := s.source.ReadRange(s.ctx, offset, s.size-offset)
		if err != nil {
			return 0, err
		}
		s.body = body
	}
	n, err := io.ReadFull(s.body, dest[:min(int64(len(dest)), s.size-offset)])
	s.position = offset + int64(n)
	switch {
	case err == io.EOF: // only the bare one would pass for the end of the blob
		s.endRange()
		return n, io.ErrUnexpectedEOF
	case err != nil:
		s.endRange()
	case n < len(dest):
		err = io.EOF
	}
	return n, err
}

// Close ends the range under way.
func (s *Sequential) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endRange()
	return nil
}

func (s *Sequential) endRange() {
	if s.body != nil {
		_ = s.body.Close()
		s.body = nil
	}
}
