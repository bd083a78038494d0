package index_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

type countingReader struct {
	io.ReaderAt
	reads, bytes int
}

func (r *countingReader) ReadAt(p []byte, offset int64) (int, error) {
	r.reads++
	r.bytes += len(p)
	return r.ReaderAt.ReadAt(p, offset)
}

func TestOpenReadsOnlyTheTail(t *testing.T) {
	var entries []harness.TarEntry
	for i := range 3000 {
		entries = append(entries, harness.File(fmt.Sprint("f", i), 0o644, fmt.Append(nil, i)))
	}
	blob, exact := write(t, harness.Tar(entries...))
	for hint, wantReads := range map[int64]int{exact.TailSize: 1, 0: 2, 1: 2, exact.TailSize - 1: 2, 1 << 60: 1} {
		ref, counted := exact, &countingReader{ReaderAt: bytes.NewReader(blob)}
		ref.TailSize = hint
		opened, err := index.Open(counted, ref)
		require.NoError(t, err)
		require.Len(t, opened.Entries, 3000)
		require.Equal(t, exact, opened.Ref)
		require.Equal(t, wantReads, counted.reads, "hint %d", hint)
		if hint <= exact.TailSize {
			require.EqualValues(t, exact.TailSize, counted.bytes)
		}
	}
}

func TestNoDamageToTheTailChangesTheIndex(t *testing.T) {
	blob, ref := write(t, harness.Tar(harness.Dir("d", 0o755), harness.File("d/f", 0o644, []byte("content"))))
	want, err := index.Open(bytes.NewReader(blob), ref)
	require.NoError(t, err)
	refused := 0
	for offset := ref.BlobSize - ref.TailSize; offset < ref.BlobSize; offset++ {
		damaged := bytes.Clone(blob)
		damaged[offset] ^= 1
		got, err := index.Open(bytes.NewReader(damaged), ref)
		if err == nil {
			require.Equal(t, want.Entries, got.Entries, "offset %d", offset)
			require.Equal(t, want.Chunks, got.Chunks, "offset %d", offset)
			continue
		}
		require.True(t, errors.Is(err, index.ErrCorrupt) || errors.Is(err, index.ErrUnsupported), "%v", err)
		refused++
	}
	const unreadBytes = 32 + 8 + 32 + 8 // claimed digest, stargz's footer, and the magic (without it, the JSON is read)
	require.EqualValues(t, ref.TailSize-unreadBytes, refused)
}

func TestAnotherBlobsIndexIsRefused(t *testing.T) {
	_, wanted := write(t, harness.Tar(harness.File("f", 0o644, []byte("good"))))
	other, ref := write(t, harness.Tar(harness.File("f", 0o644, []byte("evil"))))
	ref.TOCDigest = wanted.TOCDigest
	_, err := index.Open(bytes.NewReader(other), ref)
	require.ErrorIs(t, err, index.ErrCorrupt)
}

func TestChunkIsCheckedAgainstItsDigestAndSize(t *testing.T) {
	frameOf := func(content []byte) (index.Chunk, []byte) {
		blob, ref := write(t, harness.Tar(harness.File("f", 0o644, content)))
		opened, err := index.Open(bytes.NewReader(blob), ref)
		require.NoError(t, err)
		chunk := opened.Chunks[0]
		return chunk, blob[chunk.BlobOffset:][:chunk.BlobLength]
	}
	chunk, frame := frameOf([]byte("good"))
	_, otherContent := frameOf([]byte("evil"))
	for name, wrong := range map[string][]byte{"other content": otherContent, "gzip of other content": harness.Gzip([]byte("evil")), "cut short": frame[:len(frame)/2], "empty": nil} {
		data, err := chunk.Decode(wrong, nil)
		require.ErrorIs(t, err, index.ErrCorrupt, name)
		require.Nil(t, data, name)
	}
	_, inflating := frameOf(append([]byte("good"), make([]byte, chunkSize)...))
	for _, othersFrame := range [][]byte{inflating, harness.Gzip(append([]byte("good"), make([]byte, chunkSize)...))} {
		data, err := chunk.Decode(othersFrame, nil)
		require.NoError(t, err)
		require.Equal(t, "good", string(data))
		require.Less(t, cap(data), chunkSize, "what follows the chunk is not decompressed")
	}
}

func TestPlainBlobsHaveNoIndex(t *testing.T) {
	for _, blob := range [][]byte{nil, []byte("short"), harness.Gzip(sampleTar())} {
		_, err := index.Describe(bytes.NewReader(blob), int64(len(blob)))
		require.ErrorIs(t, err, index.ErrUnsupported)
	}
}

// The fixture is frozen: every later release must read it.
func TestVersion1Fixture(t *testing.T) {
	blob, err := os.ReadFile("testdata/v1.tar.zst")
	require.NoError(t, err)
	opened, err := index.Open(bytes.NewReader(blob), index.Ref{TOCDigest: "sha256:0af89d38fb193b0d4e082715f80cf17bb2be983d99be273b302a75990d349548", BlobSize: int64(len(blob))})
	require.NoError(t, err)
	require.Equal(t, map[string][]byte{
		"etc/motd": []byte("hello\n"),
		"empty":    {},
		"split":    bytes.Repeat([]byte("0123456789"), 60000),
	}, contents(t, blob, opened))
	require.Equal(t, index.Entry{
		Type: '2', Name: "link", LinkName: "etc/motd", Mode: 0o777, UID: 7, GID: 8, ModTime: 1700000000e9, AccessTime: 1700000000e9,
		Xattrs: []index.Xattr{{Name: "user.note", Value: "kept"}},
	}, opened.Entries[2])
}

// The fixture is frozen: every later release must read it.
func TestVersion2Fixture(t *testing.T) {
	blob, err := os.ReadFile("testdata/v2.tar.zst")
	require.NoError(t, err)
	opened := open(t, blob, index.Ref{TOCDigest: "sha256:c50dd0987f67b2281040959679b7163a39357bd43f0813b7d2a8874cfc7384c3", BlobSize: int64(len(blob))})
	require.Equal(t, index.Entry{Type: 'g', Name: "pax_global_header"}, opened.Entries[0])
	require.Equal(t, map[string][]byte{"motd": []byte("hello\n")}, contents(t, blob, opened))
	require.NoError(t, opened.Check(index.Decompress(bytes.NewReader(blob))))
}

func TestOnlyALayerThatNeedsVersion2HasIt(t *testing.T) {
	for fixture, version := range map[string]byte{"testdata/v1.tar.zst": 1, "testdata/v2.tar.zst": 2} {
		frozen, err := os.ReadFile(fixture)
		require.NoError(t, err)
		blob, ref := write(t, decompress(t, frozen))
		require.Equal(t, version, blob[ref.BlobSize-ref.TailSize], fixture)
	}
}
