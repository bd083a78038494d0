package index

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/opencontainers/go-digest"
)

// Sections locates the metadata in a blob. podman needs this information because it does not read the footer.
type Sections struct {
	TOC, TarSplit Section
	// StoredTOCDigest is the digest of the compressed table of contents.
	StoredTOCDigest digest.Digest
}

// Section is a compressed part of a blob.
type Section struct{ Offset, StoredSize, Size int64 }

// PodmanSections verifies a blob's table of contents, and locates it. The error
// wraps [ErrUnsupported] if podman would fail on the layer.
func PodmanSections(blob io.ReaderAt, ref Ref) (Sections, error) {
	last, err := readTail(blob, ref.BlobSize, guessedTailSize)
	if err != nil {
		return Sections{}, err
	}
	toc, err := verifiedTOC(last, ref)
	if err != nil {
		return Sections{}, err
	}
	if err := suitsPodman(toc); err != nil {
		return Sections{}, err
	}
	sections := Sections{StoredTOCDigest: digest.FromBytes(toc.stored)}
	sections.TOC = Section{toc.offset, int64(len(toc.stored)), toc.textSize}
	if toc.format == Podman {
		field := func(i int) int64 { return int64(binary.LittleEndian.Uint64(last.last(podmanFooterSize)[8*i:])) }
		sections.TarSplit = Section{field(4), field(5), field(6)}
		return sections, nil
	}
	own, err := Open(blob, ref)
	if err != nil {
		return Sections{}, err
	}
	stored, offset, err := own.readTarSplit(blob)
	if err != nil {
		return Sections{}, err
	}
	_, size, err := storedTOC{format: Lazylayer, stored: stored}.measure(io.Discard)
	sections.TarSplit = Section{offset, int64(len(stored)), size}
	return sections, err
}

func suitsPodman(toc storedTOC) error {
	const podmansLimit = 150 << 20
	if toc.format != Lazylayer && toc.format != Podman {
		return fmt.Errorf("%w by podman: it has no tar-split", ErrUnsupported)
	}
	paths := map[string]bool{}
	tooLarge := checkLimit("bytes of a table of contents", uint64(toc.textSize), podmansLimit)
	return errors.Join(tooLarge, toc.walk(func(entry *tocEntry) error {
		if entry.Type == "chunk" {
			return nil
		}
		clean := path.Clean("/" + entry.Name)
		if paths[clean] {
			return entry.unsupported("is listed twice")
		}
		paths[clean] = true
		_, err := entry.header()
		return err
	}))
}
