package index

// This file has the zstd encoders and decoders. Creating one fails only for an invalid option, and these are constants.

import (
	"bytes"
	"io"
	"sync"

	"github.com/klauspost/compress/zstd"
)

// maxWindowSize is the largest window that a zstd stream may require of its decoder.
const maxWindowSize = 32 << 20

// encoders has one encoder for each level. An encoder allocates its state on first use, and runs one EncodeAll per core.
var encoders = sync.OnceValue(func() map[zstd.EncoderLevel]*zstd.Encoder {
	all := map[zstd.EncoderLevel]*zstd.Encoder{}
	for level := zstd.SpeedFastest; level <= zstd.SpeedBestCompression; level++ {
		all[level], _ = zstd.NewWriter(nil, zstd.WithEncoderLevel(level), zstd.WithEncoderCRC(false),
			zstd.WithWindowSize(2*ChunkSize), zstd.WithZeroFrames(true), zstd.WithAllLitEntropyCompression(true))
	}
	return all
})

func frameEncoder(level int) *zstd.Encoder { return encoders()[zstd.EncoderLevelFromZstd(level)] }

// section compresses metadata into memory until the whole tar has been read. Writing to it cannot fail.
type section struct {
	*zstd.Encoder
	stored bytes.Buffer
}

func newSection() *section {
	s := &section{}
	s.Encoder, _ = zstd.NewWriter(&s.stored,
		zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(128<<10))
	return s
}

func (s *section) finish() []byte {
	_ = s.Close()
	return s.stored.Bytes()
}

func newZstdStream(stored []byte) io.ReadCloser {
	stream, _ := zstd.NewReader(bytes.NewReader(stored), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindowSize))
	return stream.IOReadCloser()
}

var frameDecoder = sync.OnceValue(func() *zstd.Decoder {
	decoder, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecodeAllCapLimit(true))
	return decoder
})

// decompress refuses to produce much more than limit bytes.
func decompress(frame, scratch []byte, limit int) ([]byte, error) {
	const slack = 64 // lets the decoder use its wide copies up to the end
	if cap(scratch) < limit+slack {
		scratch = make([]byte, limit+slack)
	}
	return frameDecoder().DecodeAll(frame, scratch[:0:limit+slack])
}
