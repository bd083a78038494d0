package index

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/klauspost/compress/gzip"
	"github.com/opencontainers/go-digest"
)

const (
	podmanFooterMagic = "GNUlInUx"
	podmanFooterSize  = 64
	tarBlockSize      = 512
)

// storedTOC is a JSON table of contents as a blob holds it: compressed, and not yet verified.
type storedTOC struct {
	format Format
	offset int64
	stored []byte
	// textDigest and textSize describe the JSON text.
	textDigest digest.Digest
	textSize   int64
}

// readTOC detects the blob's format from its footer, and reads and measures the table of contents that the footer
// points to. It also streams the JSON text to check, which may refuse it.
func readTOC(last tail, check io.Writer) (toc storedTOC, err error) {
	var size int64
	field := func(footerSize, i int) int64 { return int64(binary.LittleEndian.Uint64(last.last(footerSize)[8*i:])) }
	switch string(last.last(len(footerMagic))) {
	case footerMagic:
		toc.format, toc.offset, size = Stargz, field(footerSize, 0), field(footerSize, 1)
		if _, err := last.trailer(); err == nil {
			toc.format = Lazylayer
		}
	case podmanFooterMagic:
		toc.format, toc.offset, size = Podman, field(podmanFooterSize, 0), field(podmanFooterSize, 1)
	default:
		toc.offset, err = eStargzTOCOffset(last.last(estargz.FooterSize))
		if err != nil {
			return toc, err
		}
		toc.format, size = EStargz, last.blobSize-estargz.FooterSize-toc.offset
	}
	toc.stored, err = last.section(toc.offset, size)
	if err == nil {
		toc.textDigest, toc.textSize, err = toc.measure(check)
	}
	return toc, err
}

// eStargzTOCOffset reads the extra field of the empty gzip member that ends the blob.
func eStargzTOCOffset(footer []byte) (offset int64, err error) {
	const subfieldHeader = "SG\x16\x00"
	member, err := gzip.NewReader(bytes.NewReader(footer))
	if err != nil {
		return 0, errNoIndex
	}
	if _, err := fmt.Sscanf(string(member.Extra), subfieldHeader+"%16xSTARGZ", &offset); err != nil {
		return 0, errNoIndex
	}
	return offset, nil
}

// open returns the JSON text.
func (t storedTOC) open() (io.ReadCloser, error) {
	if t.format != EStargz {
		return newZstdStream(t.stored), nil
	}
	member, err := gzip.NewReader(bytes.NewReader(t.stored))
	if err != nil {
		return nil, err
	}
	archive := tar.NewReader(member)
	_, err = archive.Next()
	return io.NopCloser(archive), err
}

// measure returns the digest and size of the JSON text. It streams the text to the writer named also, and does
// not keep the text in memory.
func (t storedTOC) measure(also io.Writer) (digest.Digest, int64, error) {
	text, err := t.open()
	if err != nil {
		return "", 0, malformed(err.Error())
	}
	defer text.Close()
	digester := digest.SHA256.Digester()
	size, err := io.Copy(io.MultiWriter(digester.Hash(), also), io.LimitReader(text, maxSectionSize+1))
	if errors.Is(err, ErrUnsupported) {
		return "", 0, err
	} else if err != nil {
		return "", 0, malformed(err.Error())
	}
	return digester.Digest(), size, checkLimit("bytes of a table of contents", uint64(size), maxSectionSize)
}

// verifiedTOC accepts the digest of the text, or that of its compressed form.
func verifiedTOC(last tail, ref Ref) (storedTOC, error) {
	toc, err := readTOC(last, &tocCounter{})
	if err == nil && toc.textDigest != ref.TOCDigest && digest.FromBytes(toc.stored) != ref.TOCDigest {
		err = mismatch(ref)
	}
	return toc, err
}
