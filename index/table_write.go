package index

import (
	"archive/tar"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/klauspost/compress/zstd"
)

// A table gets the lowest version that can hold its rows, so that older releases can read as many tables as possible.
const (
	firstTableVersion = 1
	// globalHeaderVersion adds a row for each PAX global header.
	globalHeaderVersion = 2
	// sharedFramesVersion lists the frames first, and gives each file's offset in the tar.
	sharedFramesVersion = 3
)

// tableWriter builds the compact table, the index that lazylayer itself reads.
type tableWriter struct {
	rows, digests      []byte
	entries, nameBytes int
	hasGlobalHeader    bool
	sharesFrames       bool
	// unsupported says why the tar cannot be served from a table. The table
	// then holds that reason and nothing else.
	unsupported string

	lastName    string
	lastModTime int64
	lastBlobEnd int64
	lastTarEnd  int64
}

// add appends an entry that does not share its chunks with other files.
func (t *tableWriter) add(header *tar.Header, chunks []Chunk) {
	if !t.addHeader(header) {
		return
	}
	for _, chunk := range chunks {
		t.number(chunk.BlobOffset - t.lastBlobEnd)
		t.number(int64(chunk.BlobLength))
		t.lastBlobEnd = chunk.BlobOffset + int64(chunk.BlobLength)
		t.digests = append(t.digests, chunk.SHA256[:]...)
	}
}

// addAt lists an entry of a layer whose files share frames.
func (t *tableWriter) addAt(header *tar.Header, contentOffset int64) {
	if t.addHeader(header) && hasContent(header) {
		t.number(contentOffset - t.lastTarEnd)
		t.lastTarEnd = contentOffset + header.Size
	}
}

// addHeader appends the header's fields to the rows. It returns false if this header or an earlier one has made
// the tar unsupported.
func (t *tableWriter) addHeader(header *tar.Header) bool {
	if t.unsupported != "" {
		return false
	}
	if problem := unrepresentable(header); problem != "" {
		*t = tableWriter{unsupported: fmt.Sprintf("%.200q %s", header.Name, problem)}
		return false
	}
	t.entries++
	t.hasGlobalHeader = t.hasGlobalHeader || header.Typeflag == tar.TypeXGlobalHeader
	t.nameBytes += len(header.Name)

	shared := 0
	for shared < min(len(header.Name), len(t.lastName)) && header.Name[shared] == t.lastName[shared] {
		shared++
	}
	t.lastName = header.Name
	t.rows = append(t.rows, header.Typeflag)
	t.number(int64(shared))
	t.text(header.Name[shared:])
	t.number(header.Mode & 0o7777)
	t.number(int64(header.Uid))
	t.number(int64(header.Gid))

	modTime, accessTime := extractedTimes(header)
	t.rows = binary.AppendVarint(t.rows, modTime-t.lastModTime)
	t.rows = binary.AppendVarint(t.rows, accessTime-modTime)
	t.lastModTime = modTime

	xattrs := xattrsOf(header)
	t.number(int64(len(xattrs)))
	for _, name := range slices.Sorted(maps.Keys(xattrs)) {
		t.text(name)
		t.text(string(xattrs[name]))
	}

	switch header.Typeflag {
	case tar.TypeLink, tar.TypeSymlink:
		t.text(header.Linkname)
	case tar.TypeChar, tar.TypeBlock:
		t.number(header.Devmajor)
		t.number(header.Devminor)
	case tar.TypeReg:
		t.number(header.Size)
	}
	return true
}

func (t *tableWriter) number(n int64) { t.rows = binary.AppendUvarint(t.rows, uint64(n)) }

func (t *tableWriter) text(s string) {
	t.number(int64(len(s)))
	t.rows = append(t.rows, s...)
}

func (t *tableWriter) finish(encoder *zstd.Encoder) []byte {
	version, largestChunk := firstTableVersion, ChunkSize
	if t.sharesFrames {
		version, largestChunk = sharedFramesVersion, ownFrameSize
	} else if t.hasGlobalHeader {
		version = globalHeaderVersion
	}
	var table []byte
	for _, field := range []int{version, largestChunk, t.entries, t.nameBytes, len(t.rows), len(t.unsupported)} {
		table = binary.AppendUvarint(table, uint64(field))
	}
	table = append(table, t.unsupported...)
	table = binary.AppendUvarint(table, uint64(len(t.digests)))
	table = append(table, t.digests...)
	return encoder.EncodeAll(t.rows, table)
}

// unrepresentable returns the reason why the table cannot hold an entry, or "" if it can.
func unrepresentable(header *tar.Header) string {
	outOfRange := func(n int64) bool { return n < 0 || n >= math.MaxUint32 }
	switch {
	case isSparse(header):
		return "is a sparse file"
	case tocTypes[header.Typeflag] == "" && header.Typeflag != tar.TypeXGlobalHeader:
		return fmt.Sprintf("has tar type %q", header.Typeflag)
	case len(header.Name) > maxNameLength || len(header.Linkname) > maxNameLength:
		return fmt.Sprintf("has a name or link target over the limit of %d bytes", maxNameLength)
	case len(header.PAXRecords) > maxEntryXattrs && len(xattrsOf(header)) > maxEntryXattrs:
		return fmt.Sprintf("has extended attributes over the limit of %d", maxEntryXattrs)
	case outOfRange(int64(header.Uid)) || outOfRange(int64(header.Gid)):
		return "has an owner out of range"
	case outOfRange(header.Devmajor) || outOfRange(header.Devminor):
		return "has a device number out of range"
	}
	return ""
}

func isSparse(header *tar.Header) bool {
	for key := range header.PAXRecords {
		if strings.HasPrefix(key, "GNU.sparse.") {
			return true
		}
	}
	return header.Typeflag == tar.TypeGNUSparse
}

func xattrsOf(header *tar.Header) map[string][]byte {
	var xattrs map[string][]byte
	for key, value := range header.PAXRecords {
		if name, ok := strings.CutPrefix(key, "SCHILY.xattr."); ok {
			if xattrs == nil {
				xattrs = map[string][]byte{}
			}
			xattrs[name] = []byte(value)
		}
	}
	return xattrs
}

func extractedTimes(header *tar.Header) (modTime, accessTime int64) {
	nanoseconds := func(t time.Time) int64 {
		if t.Before(time.Unix(0, 0)) || t.After(time.Unix(0, math.MaxInt64)) {
			return 0
		}
		return t.UnixNano()
	}
	if header.AccessTime.After(header.ModTime) {
		return nanoseconds(header.ModTime), nanoseconds(header.AccessTime)
	}
	return nanoseconds(header.ModTime), nanoseconds(header.ModTime)
}
