package index

import (
	"errors"
	"fmt"
	"io"
)

const (
	// guessedTailSize is enough for the index of a layer of about a thousand files.
	guessedTailSize = 64 << 10
	// maxHintedTailSize limits the memory that an unverified Ref.TailSize can make Open allocate.
	maxHintedTailSize = 16 << 20
)

// Open reads a blob's index and verifies it against ref.TOCDigest. It makes one ReadAt call if ref.TailSize is
// right, and at most two otherwise. Each chunk of the result belongs to one file, so a blob from [WriteShared]
// is unsupported.
func Open(blob io.ReaderAt, ref Ref) (*Index, error) { return open(blob, ref, globalHeaderVersion) }

// OpenAny is like [Open], but also opens a blob from [WriteShared]. The caller must handle [Index.SharesFrames].
func OpenAny(blob io.ReaderAt, ref Ref) (*Index, error) { return open(blob, ref, sharedFramesVersion) }

func open(blob io.ReaderAt, ref Ref, lastVersion uint64) (*Index, error) {
	if err := ref.TOCDigest.Validate(); err != nil {
		return nil, fmt.Errorf("%w: table of contents digest %q: %w", ErrUnsupported, ref.TOCDigest, err)
	}
	size := int64(guessedTailSize)
	if ref.TailSize > 0 {
		size = min(max(ref.TailSize, trailerSize), maxHintedTailSize)
	}
	last, err := readTail(blob, ref.BlobSize, size)
	if err != nil {
		return nil, err
	}
	end, err := last.trailer()
	if errors.Is(err, errNoIndex) {
		return openTOC(last, ref)
	} else if err != nil {
		return nil, err
	}
	ref.TailSize = end.tailSize()
	table, err := last.section(ref.BlobSize-ref.TailSize, end.tableSize)
	if err != nil {
		return nil, err
	}
	switch actual, err := end.proof.tocDigest(table); {
	case err != nil:
		return nil, err
	case actual == ref.TOCDigest:
		return parseTable(table, ref, lastVersion)
	case actual == end.tocDigest: // the blob is self-consistent, so ref may hold podman's digest
		return openTOC(last, ref)
	default:
		return nil, mismatch(ref)
	}
}

func mismatch(ref Ref) error {
	return fmt.Errorf("index is %w: it does not match its digest %s", ErrCorrupt, ref.TOCDigest)
}

// Describe returns the Ref that a blob from [Write] claims for itself. Use it only on a blob that is trusted as
// a whole, such as a file on disk or a blob whose digest was checked.
func Describe(blob io.ReaderAt, blobSize int64) (Ref, error) {
	last, err := readTail(blob, blobSize, trailerSize)
	if err != nil {
		return Ref{}, err
	}
	end, err := last.trailer()
	if err != nil {
		return Ref{}, err
	}
	return Ref{TOCDigest: end.tocDigest, BlobSize: blobSize, TailSize: end.tailSize()}, nil
}

// SharesFrames reports whether a blob claims to be from [WriteShared].
func SharesFrames(blob io.ReaderAt, blobSize int64) (bool, error) {
	last, err := readTail(blob, blobSize, trailerSize)
	if errors.Is(err, errNoIndex) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	end, _ := last.trailer() // a blob without a valid trailer does not claim to share frames
	return end.sharesFrames, nil
}

// DescribeAny is [Describe] for a blob of any [Format].
func DescribeAny(blob io.ReaderAt, blobSize int64) (Ref, error) {
	if ref, err := Describe(blob, blobSize); !errors.Is(err, errNoIndex) {
		return ref, err
	}
	last, err := readTail(blob, blobSize, trailerSize)
	if err != nil {
		return Ref{}, err
	}
	toc, err := readTOC(last, io.Discard)
	return Ref{TOCDigest: toc.textDigest, BlobSize: blobSize}, err
}

// tail is a blob whose last bytes have already been read.
type tail struct {
	blob     io.ReaderAt
	blobSize int64
	bytes    []byte
}

func readTail(blob io.ReaderAt, blobSize, size int64) (tail, error) {
	if blobSize < trailerSize {
		return tail{}, errNoIndex
	}
	t := tail{blob, blobSize, make([]byte, min(size, blobSize))}
	return t, readFull(blob, t.bytes, blobSize-int64(len(t.bytes)))
}

func (t tail) last(size int) []byte { return t.bytes[len(t.bytes)-size:] }

func (t tail) trailer() (trailer, error) { return parseTrailer(t.last(trailerSize), t.blobSize) }

// section returns a range of the blob. It reads only the part that is not already in t.bytes.
func (t tail) section(offset, size int64) ([]byte, error) {
	if offset < 0 || size < 0 || size > t.blobSize-offset {
		return nil, malformed("it lies outside the blob")
	}
	if err := checkLimit("index bytes", uint64(size), maxSectionSize); err != nil {
		return nil, err
	}
	missing := t.blobSize - int64(len(t.bytes)) - offset
	if missing <= 0 {
		return t.bytes[-missing:][:size], nil
	}
	whole, missing := make([]byte, size), min(missing, size)
	copy(whole[missing:], t.bytes)
	return whole, readFull(t.blob, whole[:missing], offset)
}

func readFull(blob io.ReaderAt, dest []byte, offset int64) error {
	if n, err := blob.ReadAt(dest, offset); n < len(dest) {
		return fmt.Errorf("reading the index: %w", err)
	}
	return nil
}
