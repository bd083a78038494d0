package index

import (
	"errors"

	"github.com/opencontainers/go-digest"
)

var (
	// ErrUnsupported means that a blob may be valid but cannot be read through an index, so it has to be extracted.
	ErrUnsupported = errors.New("cannot be read lazily")
	// ErrCorrupt means that bytes do not match their digest or their format.
	ErrCorrupt = errors.New("corrupt")
)

// Limits of the format. They are far above what real layers need.
const (
	maxEntries     = 4 << 20
	maxChunks      = 4 << 20
	maxXattrs      = 4 << 20 // in a layer
	maxEntryXattrs = 4096
	maxNameLength  = 4095
	maxChunkSize   = 4 << 20
	maxSectionSize = 512 << 20 // applies separately to the stored table, its rows and its names
	maxFrameTail   = 64 << 10  // padding and headers after a chunk, in its frame

	// maxForeignChunkSize is the limit for other tools' chunks. podman picks chunk boundaries with a rolling
	// checksum, and in repetitive text those boundaries are megabytes apart.
	maxForeignChunkSize = 32 << 20
)

// Ref locates a blob's index and gives the digest to verify the index against.
type Ref struct {
	// TOCDigest is the digest of the uncompressed table of contents, which is the value of the toc.digest
	// annotation. The digest of the compressed table, which podman publishes, is accepted too.
	TOCDigest digest.Digest
	// BlobSize is the size of the compressed blob.
	BlobSize int64
	// TailSize is the number of bytes at the end of the blob that hold the index. It is only a hint: if it is
	// zero or wrong, Open makes one more read. That round trip is about 7% of a short build after a cache hit.
	TailSize int64
}

// Format identifies the format of a blob's index.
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
	// SharesFrames is set for a blob from [WriteShared]. The chunks of such a blob make up the whole tar, and
	// one chunk may hold several files, each at its [Entry.ChunkOffset].
	SharesFrames bool
}

// Entry holds the fields of a tar header that extraction uses.
type Entry struct {
	Name     string // exactly as in the tar: not cleaned, maybe not UTF-8
	LinkName string
	Xattrs   []Xattr // sorted by name
	Size     int64
	// ModTime and AccessTime are in Unix nanoseconds, adjusted as containerd does: the access time is never
	// before the modification time, and a time out of range is zero.
	ModTime, AccessTime int64
	Mode                uint32 // permission, set-ID and sticky bits
	UID, GID            uint32
	DevMajor, DevMinor  uint32
	// A regular file's content is Chunks[FirstChunk:EndChunk]. Any range that those chunks do not cover is zeros.
	FirstChunk, EndChunk int32
	// ChunkOffset is where the file's content starts in a shared chunk. The chunk may continue after the content.
	ChunkOffset int32
	// TarOffset is where the file's content starts in the tar. Only List sets it.
	TarOffset int64
	Type      byte // a type flag of archive/tar; a global header is also an entry, but creates no file
}

// Xattr is an extended attribute.
type Xattr struct{ Name, Value string }
