package index

import (
	"bytes"

	"github.com/klauspost/compress/zstd"
)

// section buffers compressed metadata until the whole tar has been read.
type section struct {
	*zstd.Encoder
	stored bytes.Buffer
}

func newSection() (s *section, err error) {
	s = &section{}
	s.Encoder, err = zstd.NewWriter(&s.stored,
		zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(128<<10))
	return s, err
}

func (s *section) finish() ([]byte, error) {
	err := s.Close()
	return s.stored.Bytes(), err
}
