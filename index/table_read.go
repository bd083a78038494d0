package index

import (
	"archive/tar"
	"cmp"
	"crypto/sha256"
	"fmt"
	"math"
	"slices"
	"strings"
)

// minRowSize is the size of the smallest row. It limits how many entries a table of a given size can claim.
const minRowSize = 9

// parseTable treats the table as hostile input, because a matching digest only proves who wrote the table.
func parseTable(table []byte, ref Ref, lastVersion uint64) (*Index, error) {
	head := cursor{data: table}
	version := head.number(math.MaxUint64)
	if head.err == nil && (version < firstTableVersion || version > lastVersion) {
		return nil, fmt.Errorf("%w: its index has version %d, and this release reads versions %d to %d",
			ErrUnsupported, version, firstTableVersion, lastVersion)
	}
	chunkSize := head.limited("bytes in a chunk", maxChunkSize)
	entries := head.limited("entries", maxEntries)
	nameBytes := head.limited("bytes of names", maxSectionSize)
	rowBytes := head.limited("bytes of entries", maxSectionSize)
	unsupported := head.bytes()
	digests := head.bytes()
	if err := cmp.Or(head.err, checkLimit("chunks", uint64(len(digests)/sha256.Size), maxChunks)); err != nil {
		return nil, err
	}
	if len(unsupported) > 0 {
		return nil, fmt.Errorf("%w: %s", ErrUnsupported, printable(unsupported))
	}
	if chunkSize == 0 || entries*minRowSize > rowBytes || nameBytes > entries*maxNameLength {
		return nil, malformed("its counts disagree")
	}
	// A zstd block of 128 KiB takes at least four bytes, which limits how far the rows can expand.
	if rowBytes > uint64(len(head.rest()))*(32<<10) {
		return nil, malformed("its entries are not the size claimed")
	}
	rows, err := decompress(head.rest(), nil, int(rowBytes))
	if err != nil {
		return nil, malformed(err.Error())
	}
	if uint64(len(rows)) != rowBytes {
		return nil, malformed("its entries are not the size claimed")
	}

	x := &Index{Ref: ref, Format: Lazylayer, SharesFrames: version == sharedFramesVersion}
	x.Entries, x.Chunks = make([]Entry, entries), make([]Chunk, 0, len(digests)/sha256.Size)
	parser := rowParser{index: x, digests: digests, chunkSize: int64(chunkSize), nameBytes: int(nameBytes)}
	parser.data = rows
	parser.names.Grow(int(nameBytes))
	if x.SharesFrames {
		parser.frames()
	}
	for i := 0; i < len(x.Entries) && parser.err == nil; i++ {
		parser.entry(&x.Entries[i])
	}
	if parser.err != nil {
		return nil, parser.err
	}
	if len(parser.rest()) > 0 || len(parser.digests) > 0 {
		return nil, malformed("it has bytes left over")
	}
	return x, nil
}

type rowParser struct {
	cursor
	index     *Index
	digests   []byte
	chunkSize int64
	names     strings.Builder // a single allocation that backs every Entry.Name
	nameBytes int
	xattrs    uint64

	lastName    string
	lastModTime int64
	lastBlobEnd int64
	// If files share frames, these give the frame and the offset in it where the previous file ended.
	frame   int
	inFrame int64
}

func (p *rowParser) entry(e *Entry) {
	e.Type = byte(p.number(math.MaxInt8))
	shared := p.lastName[:p.number(uint64(len(p.lastName)))]
	suffix := p.bytes()
	length := len(shared) + len(suffix)
	if !p.isWithin("bytes in a name", uint64(length), maxNameLength) {
		return
	}
	if p.names.Len()+length > p.nameBytes {
		p.fail(malformed("its names are not the size claimed"))
		return
	}
	p.names.WriteString(shared)
	p.names.Write(suffix)
	e.Name = p.names.String()[p.names.Len()-length:]
	p.lastName = e.Name

	e.Mode = uint32(p.number(0o7777))
	e.UID, e.GID = p.id(), p.id()
	e.ModTime = p.lastModTime + p.signed()
	e.AccessTime = e.ModTime + p.signed()
	p.lastModTime = e.ModTime
	if e.ModTime < 0 || e.AccessTime < 0 {
		p.fail(malformed("a time is out of range"))
	}
	xattrs := p.limited("extended attributes on an entry", maxEntryXattrs)
	p.xattrs += xattrs
	if !p.isWithin("extended attributes", p.xattrs, maxXattrs) {
		return
	}
	e.Xattrs = slices.Grow(e.Xattrs, int(xattrs))
	for range xattrs {
		e.Xattrs = append(e.Xattrs, Xattr{Name: string(p.bytes()), Value: string(p.bytes())})
	}

	switch e.Type {
	case tar.TypeLink, tar.TypeSymlink:
		if target := p.bytes(); p.isWithin("bytes in a link target", uint64(len(target)), maxNameLength) {
			e.LinkName = string(target)
		}
	case tar.TypeChar, tar.TypeBlock:
		e.DevMajor, e.DevMinor = p.id(), p.id()
	case tar.TypeReg:
		if p.index.SharesFrames {
			p.sharedContent(e)
		} else {
			p.content(e)
		}
	case tar.TypeDir, tar.TypeFifo, tar.TypeXGlobalHeader:
	default:
		p.fail(malformed("an entry has an unknown type"))
	}
}

func (p *rowParser) content(e *Entry) {
	e.Size = int64(p.number(uint64(len(p.digests)/sha256.Size) * uint64(p.chunkSize)))
	e.FirstChunk = int32(len(p.index.Chunks))
	dataEnd := p.index.Ref.BlobSize - p.index.Ref.TailSize
	for offset := int64(0); offset < e.Size && p.err == nil; offset += p.chunkSize {
		chunk := Chunk{FileOffset: offset, Size: int32(min(p.chunkSize, e.Size-offset))}
		chunk.BlobOffset = p.lastBlobEnd + int64(p.number(uint64(dataEnd-p.lastBlobEnd)))
		p.addChunk(chunk, dataEnd)
	}
	e.EndChunk = int32(len(p.index.Chunks))
}

// addChunk reads the length of the chunk's frame, assigns the next digest to the chunk, and appends it to the index.
func (p *rowParser) addChunk(chunk Chunk, dataEnd int64) {
	// zstd never doubles the size of its input, so reject a longer frame rather than allocate a buffer for it.
	maxLength := min(dataEnd-chunk.BlobOffset, 2*(int64(chunk.Size)+maxFrameTail))
	chunk.BlobLength = int32(p.number(uint64(maxLength)))
	if chunk.BlobLength == 0 {
		p.fail(malformed("a frame is empty"))
	}
	chunk.SHA256, p.digests = [sha256.Size]byte(p.digests), p.digests[sha256.Size:]
	p.lastBlobEnd = chunk.BlobOffset + int64(chunk.BlobLength)
	p.index.Chunks = append(p.index.Chunks, chunk)
}

func malformed(how string) error { return fmt.Errorf("index is %w: %s", ErrCorrupt, how) }

// printable shortens text from a blob and replaces unprintable characters, so that the text cannot control a terminal.
func printable(text []byte) string {
	const maxLength = 1024
	return strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' {
			return '?'
		}
		return r
	}, string(text[:min(len(text), maxLength)]))
}
