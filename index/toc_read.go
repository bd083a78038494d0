package index

import (
	"archive/tar"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/opencontainers/go-digest"
)

// openTOC reads the JSON table of contents, for a blob without a compact table.
func openTOC(last tail, ref Ref) (*Index, error) {
	toc, err := verifiedTOC(last, ref)
	if err != nil {
		return nil, err
	}
	ref.TailSize = 0
	parser := tocParser{index: &Index{Ref: ref, Format: toc.format}, dataEnd: toc.offset}
	if err := toc.walk(parser.add); err != nil {
		return nil, err
	}
	if err := parser.endFile(); err != nil {
		return nil, err
	}
	if toc.format == EStargz && slices.ContainsFunc(parser.index.Entries, isLandmark) {
		return parser.index, parser.addOwnEntry(toc)
	}
	return parser.index, nil
}

// isLandmark reports whether the entry marks an eStargz layer whose tar was rebuilt. A rebuilt tar includes the
// table of contents, which is then extracted like any file. The tar in BuildKit's eStargz ends before the
// table.
func isLandmark(entry Entry) bool {
	return entry.Name == estargz.PrefetchLandmark || entry.Name == estargz.NoPrefetchLandmark
}

// walk decodes one entry at a time.
func (t storedTOC) walk(visit func(*tocEntry) error) error {
	text, err := t.open()
	if err != nil {
		return malformed(err.Error())
	}
	defer text.Close()
	const maxValueSize = 16 << 20
	limited := &io.LimitedReader{R: text, N: maxValueSize}
	decoder := json.NewDecoder(limited)
	if token, _ := decoder.Token(); token != json.Delim('{') {
		return malformed("it is no JSON object")
	}
	var version int
	for decoder.More() && err == nil {
		switch key, _ := decoder.Token(); key {
		case "version":
			err = decoder.Decode(&version)
		case "entries":
			var start json.Token
			for start, err = decoder.Token(); start == json.Delim('[') && err == nil && decoder.More(); {
				var entry tocEntry
				limited.N = maxValueSize
				err = decoder.Decode(&entry)
				if err == nil {
					if err := visit(&entry); err != nil {
						return err
					}
				}
			}
			if start != nil && err == nil {
				_, err = decoder.Token()
			}
		default:
			err = decoder.Decode(new(json.RawMessage))
		}
	}
	if end, endErr := decoder.Token(); err != nil || end != json.Delim('}') {
		return malformed(fmt.Sprintf("its JSON is not valid: %.200q", cmp.Or(err, endErr, io.ErrUnexpectedEOF)))
	}
	if version != 1 {
		return fmt.Errorf("%w: its table of contents has version %d, and this release reads version 1", ErrUnsupported, version)
	}
	return nil
}

// tocParser treats the table as hostile input, because a matching digest only proves who wrote the table.
type tocParser struct {
	index   *Index
	dataEnd int64

	// file is the last regular file, and covered is how many of its bytes the chunks so far cover.
	file    tocEntry
	covered int64
	// lastOffset is the blob offset of the last chunk listed, even if that chunk was left out of the index.
	lastOffset int64
}

func (p *tocParser) add(listed *tocEntry) error {
	if listed.Type == "chunk" {
		return p.addChunk(listed)
	}
	if err := p.endFile(); err != nil {
		return err
	}
	header, err := listed.header()
	if err != nil {
		return err
	}
	entry := entryOf(header, 0)
	p.file, p.covered = tocEntry{}, 0
	if entry.Type == tar.TypeReg {
		p.file, entry.FirstChunk, entry.EndChunk = *listed, int32(len(p.index.Chunks)), int32(len(p.index.Chunks))
	}
	p.index.Entries = append(p.index.Entries, entry)
	if entry.Size == 0 {
		return nil
	}
	return p.addChunk(listed)
}

func (p *tocParser) endFile() error {
	if p.covered != p.file.Size {
		return malformed(fmt.Sprintf("the chunks of %.200q do not add up to its size", p.file.Name))
	}
	return nil
}

func (p *tocParser) addChunk(listed *tocEntry) error {
	size := cmp.Or(listed.ChunkSize, p.file.Size-p.covered)
	sum := listed.ChunkDigest
	if size == p.file.Size {
		sum = cmp.Or(sum, listed.Digest)
	}
	switch {
	case listed.InnerOffset != 0 || listed.Offset == p.lastOffset && listed.Offset != 0:
		return listed.unsupported("shares its frame with another file")
	case listed.Name != p.file.Name || listed.ChunkOffset != p.covered || size <= 0 || size > p.file.Size-p.covered,
		listed.Offset <= p.lastOffset || listed.Offset >= p.dataEnd:
		return malformed(fmt.Sprintf("a chunk of %.200q is out of place", listed.Name))
	}
	p.covered, p.lastOffset = p.covered+size, listed.Offset
	if n := len(p.index.Chunks); n > 0 {
		before := &p.index.Chunks[n-1]
		before.BlobLength = int32(min(int64(before.BlobLength), listed.Offset-before.BlobOffset))
	}
	if size > maxChunkSize && listed.ChunkType == "zeros" {
		return nil
	}
	end := p.dataEnd
	if p.file.EndOffset > listed.Offset {
		end = min(end, p.file.EndOffset)
	}
	return p.appendChunk(listed, Chunk{BlobOffset: listed.Offset, FileOffset: listed.ChunkOffset}, size, end, sum)
}

// appendChunk adds a chunk to the last entry. The chunk's frame ends at or before blobEnd.
func (p *tocParser) appendChunk(listed *tocEntry, chunk Chunk, size, blobEnd int64, sum digest.Digest) error {
	if size > maxForeignChunkSize {
		return listed.unsupported(fmt.Sprintf("has a chunk of %d bytes, over the limit of %d", size, maxForeignChunkSize))
	}
	if sum.Validate() != nil || sum.Algorithm() != digest.SHA256 {
		return listed.unsupported("has a chunk without a SHA-256 digest")
	}
	_, _ = hex.Decode(chunk.SHA256[:sha256.Size], []byte(sum.Encoded())) // validated above
	// Cap the length to fetch: beyond this allowance, the frame holds only the headers of later entries.
	const longestBlock = 256 << 10
	chunk.Size, chunk.BlobLength = int32(size), int32(min(blobEnd-chunk.BlobOffset, size+size/8+longestBlock))
	p.index.Chunks = append(p.index.Chunks, chunk)
	p.index.Entries[len(p.index.Entries)-1].EndChunk++
	return nil
}

func (p *tocParser) addOwnEntry(toc storedTOC) error {
	next := int32(len(p.index.Chunks))
	entry := Entry{Type: tar.TypeReg, Name: estargz.TOCTarName, Size: toc.textSize, FirstChunk: next, EndChunk: next}
	p.index.Entries = append(p.index.Entries, entry)
	chunk := Chunk{BlobOffset: toc.offset, afterHeader: true}
	return p.appendChunk(&tocEntry{Name: entry.Name}, chunk, toc.textSize, toc.offset+int64(len(toc.stored)), toc.textDigest)
}

func (e *tocEntry) unsupported(problem string) error {
	return fmt.Errorf("%w: %.200q %s", ErrUnsupported, e.Name, problem)
}

// header returns the tar header that the entry stands for.
func (e *tocEntry) header() (*tar.Header, error) {
	header := &tar.Header{
		Name: e.Name, Linkname: e.LinkName, Mode: e.Mode, Size: e.Size, Uid: e.UID, Gid: e.GID,
		Devmajor: e.DevMajor, Devminor: e.DevMinor,
	}
	for flag, name := range tocTypes {
		if name == e.Type {
			header.Typeflag = flag
		}
	}
	texts := e.Name + e.LinkName
	if len(e.Xattrs) > 0 {
		header.PAXRecords = map[string]string{}
	}
	for name, value := range e.Xattrs {
		header.PAXRecords["SCHILY.xattr."+name], texts = string(value), texts+name
	}
	var modErr, accessErr error
	header.ModTime, modErr = parseTOCTime(e.ModTime)
	header.AccessTime, accessErr = parseTOCTime(e.AccessTime)
	switch problem := unrepresentable(header); {
	case errors.Join(modErr, accessErr) != nil || e.Size < 0:
		return nil, malformed(fmt.Sprintf("the time or size of %.200q is not valid", e.Name))
	case header.Typeflag == 0:
		return nil, e.unsupported(fmt.Sprintf("has the type %.20q", e.Type))
	case strings.ContainsRune(texts, utf8.RuneError):
		return nil, e.unsupported("has a name that is not UTF-8, which JSON cannot hold")
	case problem != "":
		return nil, e.unsupported(problem)
	}
	return header, nil
}

func parseTOCTime(text string) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	return time.Parse(time.RFC3339Nano, text)
}
