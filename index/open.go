package index

import (
	"fmt"
	"io"
)

const (
	// guessedTailSize holds the index of a layer of about a thousand files.
	guessedTailSize = 64 << 10
	// maxHintedTailSize keeps an unverified hint from costing much memory.
	maxHintedTailSize = 16 << 20
)

// Open reads a blob's index and verifies it against ref.TOCDigest, with one
// ReadAt if ref.TailSize is right and two at most otherwise.
func Open(blob io.ReaderAt, ref Ref) (*Index, error) {
	if err := ref.TOCDigest.Validate(); err != nil {
		return nil, fmt.Errorf("%w: table of contents digest %q: %w", ErrUnsupported, ref.TOCDigest, err)
	}
	size := int64(guessedTailSize)
	if ref.TailSize > 0 {
		size = min(max(ref.TailSize, trailerSize), maxHintedTailSize)
	}
	tail, end, err := readTrailer(blob, ref.BlobSize, size)
	if err != nil {
		return nil, err
	}
	ref.TailSize = end.tailSize()
	if missing := ref.TailSize - int64(len(tail)); missing > 0 {
		whole := make([]byte, ref.TailSize)
		copy(whole[missing:], tail)
		if err := readFull(blob, whole[:missing], ref.BlobSize-ref.TailSize); err != nil {
			return nil, err
		}
		tail = whole
	}
	table := tail[int64(len(tail))-ref.TailSize:][:end.tableSize]
	if actual, err := end.proof.tocDigest(table); err != nil {
		return nil, err
	} else if actual != ref.TOCDigest {
		return nil, fmt.Errorf("index is %w: it does not match its digest %s", ErrCorrupt, ref.TOCDigest)
	}
	return parseTable(table, ref)
}

// Describe returns the Ref that a blob claims for itself. It suits a blob that
// is trusted as a whole, such as a local file or one whose digest was checked.
func Describe(blob io.ReaderAt, blobSize int64) (Ref, error) {
	_, end, err := readTrailer(blob, blobSize, trailerSize)
	if err != nil {
		return Ref{}, err
	}
	return Ref{TOCDigest: end.tocDigest, BlobSize: blobSize, TailSize: end.tailSize()}, nil
}

// readTrailer reads up to size of the blob's last bytes and parses their end.
func readTrailer(blob io.ReaderAt, blobSize, size int64) ([]byte, trailer, error) {
	if blobSize < trailerSize {
		return nil, trailer{}, errNoIndex
	}
	tail := make([]byte, min(size, blobSize))
	if err := readFull(blob, tail, blobSize-int64(len(tail))); err != nil {
		return nil, trailer{}, err
	}
	end, err := parseTrailer(tail[len(tail)-trailerSize:], blobSize)
	return tail, end, err
}

func readFull(blob io.ReaderAt, dest []byte, offset int64) error {
	if n, err := blob.ReadAt(dest, offset); n < len(dest) {
		return fmt.Errorf("reading the index: %w", err)
	}
	return nil
}
