package index_test

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"testing"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/containerd/stargz-snapshotter/estargz/zstdchunked"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

func writeShared(t *testing.T, archive []byte) ([]byte, index.Ref) {
	t.Helper()
	var blob bytes.Buffer
	ref, err := index.WriteShared(&blob, bytes.NewReader(archive), 1)
	require.NoError(t, err)
	require.Equal(t, int64(blob.Len()), ref.BlobSize)
	return blob.Bytes(), ref
}

func TestSmallFilesShareFramesAndStayCheapToRead(t *testing.T) {
	var entries []harness.TarEntry
	files := map[string][]byte{}
	for i := range 3000 {
		name := fmt.Sprintf("lib/module-%d.js", i)
		files[name] = fmt.Appendf(nil, "'use strict';\nmodule.exports = require('./internal/%d');\n%x\n", i, harness.Content(uint64(i), i%90))
		entries = append(entries, harness.File(name, 0o644, files[name]))
	}
	archive := harness.Tar(entries...)
	blob, ref := writeShared(t, archive)
	separate, _ := write(t, archive)
	require.Less(t, 3*len(blob), len(separate))

	opened := open(t, blob, ref)
	require.Less(t, len(opened.Chunks), 20)
	for _, entry := range opened.Entries {
		require.Equal(t, entry.FirstChunk+1, entry.EndChunk)
		require.LessOrEqual(t, opened.Chunks[entry.FirstChunk].Size, int32(256<<10))
	}
	for _, entry := range opened.Entries[1400:1700] {
		chunk := opened.Chunks[entry.FirstChunk]
		data, err := chunk.Decode(blob[chunk.BlobOffset:][:chunk.BlobLength], nil)
		require.NoError(t, err)
		require.Equal(t, files[entry.Name], data[entry.ChunkOffset:][:entry.Size])
	}
}

// A reader that assumed each chunk belongs to one file would serve wrong bytes. A reader that found no entries
// would serve an empty layer.
func TestReadersThatKnowNoSharedFramesRefuseThem(t *testing.T) {
	blob, ref := writeShared(t, sampleTar())
	_, err := index.Open(bytes.NewReader(blob), ref)
	require.ErrorIs(t, err, index.ErrUnsupported)
	_, err = estargz.Open(io.NewSectionReader(bytes.NewReader(blob), 0, ref.BlobSize), estargz.WithDecompressors(new(zstdchunked.Decompressor)))
	require.Error(t, err)
	require.Equal(t, sampleFiles(), contents(t, blob, open(t, blob, ref)))
}

func TestCheckFindsAnyByteThatSharedFramesDoNotHave(t *testing.T) {
	honest := smallTar()
	blob, ref := writeShared(t, honest)
	opened := open(t, blob, ref)
	require.NoError(t, opened.Check(bytes.NewReader(honest)))
	for offset := 0; offset < len(honest); offset += 13 {
		other := bytes.Clone(honest)
		other[offset] ^= 1
		require.Error(t, opened.Check(bytes.NewReader(other)), "offset %d", offset)
	}
	require.ErrorContains(t, opened.Check(bytes.NewReader(append(honest, 0))), "do not add up to the tar")
	opened.Entries[1].ChunkOffset++
	require.Error(t, opened.Check(bytes.NewReader(honest)))
}

// The fixture is frozen. It holds the same tar as the version 1 fixture.
func TestVersion3Fixture(t *testing.T) {
	blob, err := os.ReadFile("testdata/v3.tar.zst")
	require.NoError(t, err)
	opened := open(t, blob, index.Ref{TOCDigest: "sha256:e103e1cea68b8d62760be828ac9764ca863cfd8c07c06b7230973ed56910b1de", BlobSize: int64(len(blob))})
	require.True(t, opened.SharesFrames)
	require.Equal(t, map[string][]byte{
		"etc/motd": []byte("hello\n"),
		"empty":    {},
		"split":    bytes.Repeat([]byte("0123456789"), 60000),
	}, contents(t, blob, opened))
	require.NoError(t, opened.Check(index.Decompress(bytes.NewReader(blob))))
}
