package index

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

var roomyBlob = Ref{BlobSize: 1 << 20, TailSize: 1 << 10}

func varints(values ...uint64) (b []byte) {
	for _, value := range values {
		b = binary.AppendUvarint(b, value)
	}
	return b
}

func tableOf(t testing.TB, header *tar.Header, chunks ...Chunk) []byte {
	t.Helper()
	encoder := frameEncoder(1)
	var table tableWriter
	table.add(header, chunks)
	return table.finish(encoder)
}

func TestHostileTablesAreRefusedCheaply(t *testing.T) {
	file := &tar.Header{Typeflag: tar.TypeReg, Name: "f", Size: 10}
	for want, table := range map[string][]byte{
		"has version 4":                        varints(4),
		"bytes in a chunk exceed the limit":    varints(1, 1<<40, 1, 1, 9, 0, 0),
		"entries exceed the limit of 4194304":  varints(1, ChunkSize, 1<<40, 1, 9, 0, 0),
		"bytes of names exceed the limit":      varints(1, ChunkSize, 1, 1<<40, 9, 0, 0),
		"bytes of entries exceed the limit":    varints(1, ChunkSize, 1, 1, 1<<40, 0, 0),
		"its counts disagree":                  varints(1, ChunkSize, maxEntries, 0, 9, 0, 0),
		"it is cut short":                      varints(1, ChunkSize, 1, 1, 9, 0, 1<<30),
		"its entries are not the size claimed": varints(1, ChunkSize, maxEntries, maxSectionSize, maxSectionSize, 0, 0),
		"a frame is empty":                     tableOf(t, file, Chunk{}),
		"out of range":                         tableOf(t, file, Chunk{BlobOffset: roomyBlob.BlobSize - 20, BlobLength: 10}),
		"cannot be read lazily: ?[2J":          append(varints(1, ChunkSize, 0, 0, 0, 4), "\x1b[2J\x00"...),
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := parseTable(table, roomyBlob, sharedFramesVersion)
		runtime.ReadMemStats(&after)
		require.ErrorContains(t, err, want)
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(4<<20), want)
	}
}

// tableWithRows returns a table with the given rows and a header that matches them.
func tableWithRows(t testing.TB, entries, chunks int, rows []byte) []byte {
	t.Helper()
	encoder := frameEncoder(1)
	table := tableWriter{rows: rows, digests: make([]byte, chunks*sha256.Size), entries: entries, nameBytes: min(entries*maxNameLength, 1<<20)}
	return table.finish(encoder)
}

func TestRowsPastALimitAreRefused(t *testing.T) {
	withXattrs := func(count int) []byte {
		return append(varints(tar.TypeDir, 0, 0, 0, 0, 0, 0, 0, uint64(count)), make([]byte, 2*count)...)
	}
	long := append(varints(maxNameLength+1), make([]byte, maxNameLength+1)...)
	for want, table := range map[string][]byte{
		"4096 bytes in a name exceed the limit of 4095":          tableWithRows(t, 1, 0, append(varints(tar.TypeDir, 0), long...)),
		"4096 bytes in a link target exceed the limit of 4095":   tableWithRows(t, 1, 0, append(varints(tar.TypeSymlink, 0, 0, 0, 0, 0, 0, 0, 0), long...)),
		"4097 extended attributes on an entry exceed the limit":  tableWithRows(t, 1, 0, withXattrs(maxEntryXattrs+1)),
		"4198400 extended attributes exceed the limit of 419430": tableWithRows(t, 2000, 0, bytes.Repeat(withXattrs(maxEntryXattrs), 2000)),
	} {
		_, err := parseTable(table, roomyBlob, sharedFramesVersion)
		require.ErrorIs(t, err, ErrUnsupported)
		require.ErrorContains(t, err, want)
	}
}

// sharedTable returns a table with frames of the given sizes and one file.
func sharedTable(t testing.TB, frames []uint64, offset, size int64) []byte {
	t.Helper()
	encoder := frameEncoder(1)
	table := tableWriter{sharesFrames: true, digests: make([]byte, len(frames)*sha256.Size)}
	for _, frame := range frames {
		table.rows = append(table.rows, varints(frame, 20)...)
	}
	table.addAt(&tar.Header{Typeflag: tar.TypeReg, Name: "f", Size: size}, offset)
	return table.finish(encoder)
}

func TestAFileLiesInOneFrameOrFillsItsFrames(t *testing.T) {
	frames := []uint64{1000, 2000, 3000}
	for place, want := range map[[2]int64][3]int32{{512, 488}: {0, 1, 512}, {1500, 10}: {1, 2, 500}, {1000, 5000}: {1, 3, 0}} {
		parsed, err := parseTable(sharedTable(t, frames, place[0], place[1]), roomyBlob, sharedFramesVersion)
		require.NoError(t, err)
		file := parsed.Entries[0]
		require.Equal(t, want, [3]int32{file.FirstChunk, file.EndChunk, file.ChunkOffset})
	}
	for _, place := range [][2]int64{{512, 489}, {1000, 4999}, {1001, 4999}, {3000, 3001}, {6000, 1}, {1 << 40, 1}} {
		_, err := parseTable(sharedTable(t, frames, place[0], place[1]), roomyBlob, sharedFramesVersion)
		require.ErrorContains(t, err, "a file neither lies in one frame nor fills its frames", "%v", place)
	}
}

// FuzzParseTable fuzzes either a table as it is stored or its uncompressed rows. Compression would otherwise
// hide the rows from the fuzzer.
func FuzzParseTable(f *testing.F) {
	var sample tableWriter
	sample.add(&tar.Header{Typeflag: tar.TypeReg, Name: "f", Size: 10}, []Chunk{{BlobOffset: 5, BlobLength: 20}})
	sample.add(&tar.Header{Typeflag: tar.TypeSymlink, Name: "fl", Linkname: "f", PAXRecords: map[string]string{"SCHILY.xattr.user.a": "b"}}, nil)
	f.Add(uint8(2), uint8(1), sample.rows)
	f.Add(uint8(0), uint8(0), tableWithRows(f, 2, 1, sample.rows))
	f.Add(uint8(0), uint8(0), sharedTable(f, []uint64{1024, 4096}, 512, 10))
	f.Fuzz(func(t *testing.T, entries, chunks uint8, table []byte) {
		if entries > 0 {
			table = tableWithRows(t, int(entries), int(chunks), table)
		}
		parsed, err := parseTable(table, roomyBlob, sharedFramesVersion)
		if err != nil {
			return
		}
		var end int64
		for _, chunk := range parsed.Chunks {
			require.GreaterOrEqual(t, chunk.BlobOffset, end)
			end = chunk.BlobOffset + int64(chunk.BlobLength)
		}
		require.LessOrEqual(t, end, roomyBlob.BlobSize-roomyBlob.TailSize)
		for _, entry := range parsed.Entries {
			room := -int64(entry.ChunkOffset)
			for _, chunk := range parsed.Chunks[entry.FirstChunk:entry.EndChunk] {
				room += int64(chunk.Size)
			}
			require.True(t, entry.Type != tar.TypeReg || entry.Size <= room)
		}
	})
}
