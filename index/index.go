package index

import (
	"errors"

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
	maxXattrs      = 4 << 20 // in a layer
	maxEntryXattrs = 4096
	maxNameLength  = 4095
	maxChunkSize   = 4 << 20
	maxSectionSize = 512 << 20 // each of: the stored table, its rows, its names
	maxFrameTail   = 64 << 10  // padding and headers after a chunk, in its frame

	// podman cuts where a rolling sum says, which in repetitive text is megabytes apart.
	maxForeignChunkSize = 32 << 20
)

// Ref locates a blob's index and says what it must hash to.
type Ref struct {
	// TOCDigest is the digest of the uncompressed table of contents, the value
	// of the toc.digest annotation. That of the stored table, which podman
	// announces, does as well.
	TOCDigest digest.Digest
	// BlobSize is the size of the compressed blob.
	BlobSize int64
	// TailSize is how many of the blob's last bytes hold the index. It is only
	// a hint: when it is zero or wrong, Open reads once more.
	TailSize int64
}

// Format says whose index a blob has.
type Format string

// The formats that Open reads.
const (
	Lazylayer Format = "zstd:chunked"
	Podman    Format = "zstd:chunked (podman)"
	Stargz    Format = "zstd:chunked (stargz)"
	EStargz   Format = "eStargz"
)

// Index lists a layer's entries in tar order, and its chunks in blob order.
type Index struct {
	Ref     Ref
	Format  Format
	Entries []Entry
	Chunks  []Chunk
	// SharesFrames is set for a blob from [WriteShared]. Its chunks add up to the whole tar,
	// and one may hold several files, each at its [Entry.ChunkOffset].
	SharesFrames bool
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
	// A regular file's content is Chunks[FirstChunk:EndChunk]. Whatever they
	// leave out is zeros.
	FirstChunk, EndChunk int32
	// ChunkOffset is where the content starts in a chunk that it shares. The chunk may go on after it.
	ChunkOffset int32
	// TarOffset is where that content starts in the tar. Only List sets it.
	TarOffset int64
	Type      byte // a type flag of archive/tar; a global header is an entry too, which makes no file
}

// Xattr is an extended attribute.
type Xattr struct{ Name, Value string }
