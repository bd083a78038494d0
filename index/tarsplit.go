package index

import (
	"archive/tar"
	"encoding/binary"
	"encoding/json"
	"io"

	"github.com/vbatts/tar-split/tar/storage"
)

// tarSplitWriter records all of the tar's bytes except file contents, which podman needs to rebuild the tar. It
// replaces the tar-split library's packer, because the packer rejects a tar that repeats a name.
type tarSplitWriter struct {
	section  *section
	encoder  *json.Encoder
	segment  []byte
	position int
}

func newTarSplitWriter() *tarSplitWriter {
	s := newSection()
	return &tarSplitWriter{section: s, encoder: json.NewEncoder(s)}
}

// addOther records bytes that are not file content.
func (t *tarSplitWriter) addOther(p []byte) {
	const maxSegment = 4 << 20 // larger than the headers of any one entry, which must stay in one segment
	t.segment = append(t.segment, p...)
	if len(t.segment) > maxSegment {
		t.endSegment()
	}
}

func (t *tarSplitWriter) endSegment() {
	if len(t.segment) > 0 {
		t.add(storage.Entry{Type: storage.SegmentType, Payload: t.segment})
		t.segment = t.segment[:0]
	}
}

// addFile records a file, and is called after the file's headers are written. crc is nil if the file's content
// was not split off into chunks.
func (t *tarSplitWriter) addFile(header *tar.Header, crc []byte) {
	t.endSegment()
	entry := storage.Entry{Type: storage.FileType, Payload: crc}
	entry.SetName(header.Name)
	if crc != nil {
		entry.Size = header.Size
	}
	t.add(entry)
}

func (t *tarSplitWriter) add(entry storage.Entry) {
	entry.Position = t.position
	t.position++
	_ = t.encoder.Encode(entry) // no field can fail
}

func (t *tarSplitWriter) finish() []byte {
	t.endSegment()
	return t.section.finish()
}

// readTarSplit finds the skippable frame that ends where the table of contents begins.
func (x *Index) readTarSplit(blob io.ReaderAt) (stored []byte, offset int64, err error) {
	var footer [footerSize]byte
	if err := readFull(blob, footer[:], x.Ref.BlobSize-footerSize); err != nil {
		return nil, 0, err
	}
	var start int64
	if n := len(x.Chunks); n > 0 {
		start = x.Chunks[n-1].BlobOffset + int64(x.Chunks[n-1].BlobLength)
	}
	end := int64(binary.LittleEndian.Uint64(footer[:])) - skippableHeaderSize
	if end <= start || end > x.Ref.BlobSize || end-start > maxSectionSize {
		return nil, 0, malformed("its footer is out of range")
	}
	rest := make([]byte, end-start)
	if err := readFull(blob, rest, start); err != nil {
		return nil, 0, err
	}
	for ; len(rest) >= skippableHeaderSize; rest = rest[1:] {
		magic, size := binary.LittleEndian.Uint32(rest), binary.LittleEndian.Uint32(rest[4:])
		if magic == skippableMagic && int(size) == len(rest)-skippableHeaderSize {
			return rest[skippableHeaderSize:], end - int64(len(rest)) + skippableHeaderSize, nil
		}
	}
	return nil, 0, malformed("it has no tar-split")
}
