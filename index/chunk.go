package index

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/klauspost/compress/gzip"
)

// Chunk is a piece of one file, stored at the start of one zstd frame or gzip member. With
// [Index.SharesFrames], a chunk is a whole frame, which may hold several files and their headers.
type Chunk struct {
	BlobOffset int64
	FileOffset int64
	BlobLength int32 // length of the frame, or of the part of the frame that holds the piece
	Size       int32 // uncompressed size of the piece
	SHA256     [sha256.Size]byte

	// afterHeader is set for the chunk that holds an eStargz table of contents, because that gzip member starts
	// with a tar header.
	afterHeader bool
}

// Decode decompresses the chunk's frame, verifies the bytes against the chunk's digest, and returns them. It
// reuses scratch if scratch is large enough. The frame may come from another blob, in any format, that has the
// same piece.
func (c *Chunk) Decode(frame, scratch []byte) ([]byte, error) {
	data, err := c.decompress(frame, scratch)
	if err != nil {
		return nil, fmt.Errorf("chunk at blob offset %d is %w: %w", c.BlobOffset, ErrCorrupt, err)
	}
	if len(data) < int(c.Size) || sha256.Sum256(data[:c.Size]) != c.SHA256 {
		return nil, fmt.Errorf("chunk at blob offset %d is %w: it does not match its digest", c.BlobOffset, ErrCorrupt)
	}
	return data[:c.Size], nil
}

var (
	gzipMagic   = []byte{0x1f, 0x8b}
	gzipReaders = sync.Pool{New: func() any { return new(gzip.Reader) }}
)

func (c *Chunk) decompress(frame, scratch []byte) ([]byte, error) {
	if bytes.HasPrefix(frame, gzipMagic) {
		member := gzipReaders.Get().(*gzip.Reader)
		defer gzipReaders.Put(member)
		if err := member.Reset(bytes.NewReader(frame)); err != nil {
			return nil, err
		}
		return c.readPiece(member, scratch)
	}
	if data, err := decompress(frame, scratch, int(c.Size)+maxFrameTail); err == nil {
		return data, nil
	}
	// stargz-snapshotter puts any number of tar headers after the chunk in the same frame. Decode the frame as
	// a stream, so that those headers are never decompressed.
	stream := newZstdStream(frame)
	defer stream.Close()
	data, err := c.readPiece(stream, scratch)
	if err == nil && sha256.Sum256(data) != c.SHA256 {
		return nil, fmt.Errorf("it does not match its digest, and is damaged or inflates past its limit of %d bytes", c.Size)
	}
	return data, err
}

func (c *Chunk) readPiece(stream io.Reader, scratch []byte) ([]byte, error) {
	if c.afterHeader {
		if _, err := io.CopyN(io.Discard, stream, tarBlockSize); err != nil {
			return nil, err
		}
	}
	data := slices.Grow(scratch[:0], int(c.Size))[:c.Size]
	_, err := io.ReadFull(stream, data)
	return data, err
}
