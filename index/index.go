package index

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
)

var (
	// ErrUnsupported means that a blob may be sound but cannot be read through
	// an index, so it has to be extracted.
	ErrUnsupported = errors.New("cannot be read lazily")
	// ErrCorrupt means that bytes do not match their digest or their format.
	ErrCorrupt = errors.New("corrupt")
)

// Limits of the format. They stand far above real layers.
const (
	maxEntries     = 4 << 20
	maxChunks      = 4 << 20
	maxNameLength  = 4095
	maxChunkSize   = 4 << 20
	maxSectionSize = 512 << 20 // each of: the stored table, its rows, its names
	maxFrameTail   = 64 << 10  // padding and headers after a chunk, in its frame
)

// Ref locates a blob's index and says what it must hash to.
type Ref struct {
	// TOCDigest is the digest of the uncompressed table of contents, the value
	// of the toc.digest annotation.
	TOCDigest digest.Digest
	// BlobSize is the size of the compressed blob.
	BlobSize int64
	// TailSize is how many of the blob's last bytes hold the index. It is only
	// a hint: when it is zero or wrong, Open reads once more.
	TailSize int64
}

// Index lists a layer's entries in tar order, and its chunks in blob order.
type Index struct {
	Ref     Ref
	Entries []Entry
	Chunks  []Chunk
}

// Entry is what extraction uses of one tar header.
type Entry struct {
	Name     string // exactly as in the tar: not cleaned, maybe not UTF-8
	LinkName string
	Xattrs   []Xattr // sorted by name
	Size     int64
	// ModTime and AccessTime are Unix nanoseconds, as containerd sets them: the
	// access time is never the earlier one, and a time out of range is zero.
	ModTime, AccessTime int64
	Mode                uint32 // permission, set-ID and sticky bits
	UID, GID            uint32
	DevMajor, DevMinor  uint32
	// A regular file's content is Chunks[FirstChunk:EndChunk].
	FirstChunk, EndChunk int32
	// TarOffset is where that content starts in the tar. Only List sets it.
	TarOffset int64
	Type      byte // a type flag of archive/tar
}

// Xattr is an extended attribute.
type Xattr struct{ Name, Value string }

// Chunk is a piece of one file, at the start of one zstd frame.
type Chunk struct {
	BlobOffset int64
	FileOffset int64
	BlobLength int32 // of the frame
	Size       int32 // of the piece
	SHA256     [sha256.Size]byte
}

// Decode decompresses the chunk's frame and returns the chunk's bytes, once
// they match their digest. It reuses scratch if that is large enough.
func (c *Chunk) Decode(frame, scratch []byte) ([]byte, error) {
	data, err := decompress(frame, scratch, int(c.Size)+maxFrameTail)
	if err != nil {
		return nil, fmt.Errorf("chunk at blob offset %d is %w: %w", c.BlobOffset, ErrCorrupt, err)
	}
	if len(data) < int(c.Size) || sha256.Sum256(data[:c.Size]) != c.SHA256 {
		return nil, fmt.Errorf("chunk at blob offset %d is %w: it does not match its digest", c.BlobOffset, ErrCorrupt)
	}
	return data[:c.Size], nil
}

var sharedDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecodeAllCapLimit(true))
})

// decompress refuses to produce much more than limit bytes.
func decompress(frame, scratch []byte, limit int) ([]byte, error) {
	decoder, err := sharedDecoder()
	if err != nil {
		return nil, err
	}
	const slack = 64 // lets the decoder use its wide copies up to the end
	if cap(scratch) < limit+slack {
		scratch = make([]byte, limit+slack)
	}
	return decoder.DecodeAll(frame, scratch[:0:limit+slack])
}
