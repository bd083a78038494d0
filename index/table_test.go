package index

import (
	"archive/tar"
	"encoding/binary"
	"runtime"
	"testing"

	"github.com/klauspost/compress/zstd"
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
	encoder, err := frameEncoder(zstd.SpeedFastest)
	require.NoError(t, err)
	var table tableWriter
	table.add(header, chunks)
	return table.finish(encoder)
}

func TestHostileTablesAreRefusedCheaply(t *testing.T) {
	file := &tar.Header{Typeflag: tar.TypeReg, Name: "f", Size: 10}
	for want, table := range map[string][]byte{
		"has version 2":                        varints(2),
		"bytes in a chunk exceed the limit":    varints(1, 1<<40, 1, 1, 9, 0, 0),
		"entries exceed the limit of 4194304":  varints(1, chunkSize, 1<<40, 1, 9, 0, 0),
		"bytes of names exceed the limit":      varints(1, chunkSize, 1, 1<<40, 9, 0, 0),
		"bytes of entries exceed the limit":    varints(1, chunkSize, 1, 1, 1<<40, 0, 0),
		"its counts disagree":                  varints(1, chunkSize, maxEntries, 0, 9, 0, 0),
		"it is cut short":                      varints(1, chunkSize, 1, 1, 9, 0, 1<<30),
		"its entries are not the size claimed": varints(1, chunkSize, maxEntries, maxSectionSize, maxSectionSize, 0, 0),
		"a frame is empty":                     tableOf(t, file, Chunk{}),
		"out of range":                         tableOf(t, file, Chunk{BlobOffset: roomyBlob.BlobSize - 20, BlobLength: 10}),
		"cannot be read lazily: ?[2J":          append(varints(1, chunkSize, 0, 0, 0, 4), "\x1b[2J\x00"...),
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := parseTable(table, roomyBlob)
		runtime.ReadMemStats(&after)
		require.ErrorContains(t, err, want)
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(4<<20), want)
	}
}

func FuzzParseTable(f *testing.F) {
	f.Add(tableOf(f, &tar.Header{Typeflag: tar.TypeReg, Name: "f", Size: 10}, Chunk{BlobOffset: 5, BlobLength: 20}))
	f.Add(tableOf(f, &tar.Header{Typeflag: tar.TypeSymlink, Name: "l", Linkname: "f", PAXRecords: map[string]string{"SCHILY.xattr.user.a": "b"}}))
	f.Fuzz(func(t *testing.T, table []byte) {
		parsed, err := parseTable(table, roomyBlob)
		if err != nil {
			return
		}
		var end int64
		for _, chunk := range parsed.Chunks {
			require.GreaterOrEqual(t, chunk.BlobOffset, end)
			end = chunk.BlobOffset + int64(chunk.BlobLength)
		}
		require.LessOrEqual(t, end, roomyBlob.BlobSize-roomyBlob.TailSize)
	})
}
