package index_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/containerd/stargz-snapshotter/estargz/zstdchunked"
	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

type stargzZstd struct {
	zstdchunked.Compressor
	zstdchunked.Decompressor
}

func buildStargz(t *testing.T, archive []byte, options ...estargz.Option) ([]byte, index.Ref) {
	built, err := estargz.Build(io.NewSectionReader(bytes.NewReader(archive), 0, int64(len(archive))), options...)
	require.NoError(t, err)
	defer built.Close()
	blob, err := io.ReadAll(built)
	require.NoError(t, err)
	return blob, index.Ref{TOCDigest: built.TOCDigest(), BlobSize: int64(len(blob))}
}

// manyHeaders returns a tar with megabytes of headers after a file. stargz stores those headers in the file's frame.
func manyHeaders() []byte {
	entries := []harness.TarEntry{harness.File("first", 0o644, harness.Content(1, 300_000))}
	for i := range 4000 {
		entries = append(entries, harness.Symlink(fmt.Sprint("link", i), string(harness.Content(uint64(i), 99))+string(harness.Content(uint64(i+5000), 200))))
	}
	return harness.Tar(append(entries, harness.File("last", 0o600, []byte("last")))...)
}

func TestOpensWhatStargzSnapshotterWrites(t *testing.T) {
	withZstd := estargz.WithCompression(&stargzZstd{Compressor: zstdchunked.Compressor{CompressionLevel: zstd.SpeedDefault}})
	fast := estargz.WithCompressionLevel(1)
	for _, archive := range [][]byte{sampleTar(), manyHeaders(), harness.Tar()} {
		for _, c := range []struct {
			format  index.Format
			options []estargz.Option
		}{
			{index.EStargz, []estargz.Option{fast}},
			{index.EStargz, []estargz.Option{fast, estargz.WithChunkSize(100_000)}},
			{index.Stargz, []estargz.Option{withZstd}},
			{index.Stargz, []estargz.Option{withZstd, estargz.WithChunkSize(100_000)}},
		} {
			blob, ref := buildStargz(t, archive, c.options...)
			opened := open(t, blob, ref)
			require.Equal(t, c.format, opened.Format)
			require.NoError(t, opened.Check(index.Decompress(bytes.NewReader(blob))), c.format)
			require.NoError(t, opened.CheckChunks(bytes.NewReader(blob)))
			claimed, err := index.DescribeAny(bytes.NewReader(blob), ref.BlobSize)
			require.NoError(t, err)
			require.Equal(t, ref, claimed)

			_, err = index.PodmanSections(bytes.NewReader(blob), ref)
			require.ErrorIs(t, err, index.ErrUnsupported)
			ref.TOCDigest = digest.FromString("another")
			_, err = index.Open(bytes.NewReader(blob), ref)
			require.ErrorIs(t, err, index.ErrCorrupt)
		}
	}
}

func TestOpensLosslessEStargz(t *testing.T) {
	var blob bytes.Buffer
	writer := estargz.NewWriterLevel(&blob, 1)
	require.NoError(t, writer.AppendTarLossLess(bytes.NewReader(sampleTar())))
	tocDigest, err := writer.Close()
	require.NoError(t, err)
	opened := open(t, blob.Bytes(), index.Ref{TOCDigest: tocDigest, BlobSize: int64(blob.Len())})
	require.Equal(t, sampleFiles(), contents(t, blob.Bytes(), opened))
	require.NoError(t, opened.Check(index.Decompress(bytes.NewReader(blob.Bytes()))))
}

func TestStargzThatCannotBeServedExactlyIsDeclined(t *testing.T) {
	small := harness.Tar(harness.File("a", 0o644, []byte("a")), harness.File("b", 0o644, []byte("b")))
	for want, c := range map[string]struct {
		archive []byte
		option  estargz.Option
	}{
		"shares its frame": {small, estargz.WithMinChunkSize(1 << 20)},
		"over the limit":   {harness.Tar(harness.File("a", 0o644, make([]byte, 33<<20))), estargz.WithChunkSize(64 << 20)},
		"not UTF-8":        {harness.Tar(harness.File("caf\xe9", 0o644, nil)), estargz.WithCompressionLevel(1)},
	} {
		blob, ref := buildStargz(t, c.archive, c.option)
		_, err := index.Open(bytes.NewReader(blob), ref)
		require.ErrorIs(t, err, index.ErrUnsupported)
		require.ErrorContains(t, err, want)
	}
}

// withTOC returns a blob of 1,000 zero bytes followed by the given table of contents.
func withTOC(text string) (*bytes.Reader, index.Ref) {
	blob := zstd.EncodeTo(make([]byte, 1000), []byte(text))
	for _, field := range []int{1000, len(blob) - 1000, len(text), 1} {
		blob = binary.LittleEndian.AppendUint64(blob, uint64(field))
	}
	blob = append(blob, "GnUlInUx"...)
	return bytes.NewReader(blob), index.Ref{TOCDigest: digest.FromString(text), BlobSize: int64(len(blob))}
}

func tocOf(entries string) string {
	return `{"version":1,"entries":[` + strings.ReplaceAll(entries, "SUM", `"chunkDigest":"`+digest.FromString("").String()+`"`) + `]}`
}

func TestHostileTablesOfContentsAreRefused(t *testing.T) {
	const firstHalf = `{"type":"reg","name":"f","size":8,"offset":10,"chunkSize":4,SUM}`
	_, err := index.Open(withTOC(tocOf(firstHalf + `,{"type":"chunk","name":"f","offset":20,"chunkOffset":4,SUM}`)))
	require.NoError(t, err)
	for text, want := range map[string]string{
		`[]`:                       "no JSON object",
		`{"version":1,"entries":[`: "not valid",
		`{"version":2}`:            "version 2",
		tocOf(firstHalf):           "do not add up",
		tocOf(`{"type":"chunk","name":"","offset":5,SUM}`):                                "out of place",
		tocOf(firstHalf + `,{"type":"chunk","name":"f","offset":5,"chunkOffset":4,SUM}`):  "out of place",
		tocOf(firstHalf + `,{"type":"chunk","name":"f","offset":20,"chunkOffset":3,SUM}`): "out of place",
		tocOf(`{"type":"reg","name":"f","size":8,"offset":1000,SUM}`):                     "out of place",
		tocOf(`{"type":"reg","name":"f","size":-1}`):                                      "not valid",
		tocOf(`{"type":"reg","name":"f","size":8,"offset":10}`):                           "without a SHA-256",
		tocOf(`{"type":"socket","name":"f"}`):                                             `type "socket"`,
		tocOf(`{"type":"dir","name":"f","uid":-1}`):                                       "owner out of range",
		tocOf(`{"type":"dir","name":"` + strings.Repeat("x", 17<<20) + `"}`):              "not valid",
	} {
		_, err := index.Open(withTOC(text))
		require.ErrorContains(t, err, want, "%.200s", text)
	}
}

func TestTablesOfContentsPastALimitAreRefusedBeforeTheyAreDecoded(t *testing.T) {
	const limit = 4 << 20
	for want, text := range map[string]string{
		"entries and chunks exceed the limit of 4194304":  tocOf(strings.Repeat(`{},`, limit) + `{}`),
		"extended attributes exceed the limit of 4194304": tocOf(`{"xattrs":{` + strings.Repeat(`"":"",`, limit) + `"":""}}`),
	} {
		_, err := index.Open(withTOC(text)) // decoding would reject the first entry for its type instead
		require.ErrorIs(t, err, index.ErrUnsupported)
		require.ErrorContains(t, err, want)
	}
	_, err := index.Open(withTOC(tocOf(`{"type":"dir","name":"d","note":"\\\"` + strings.Repeat("}{", limit+1) + `"}`)))
	require.NoError(t, err, "what is in a string does not count")
}

func FuzzOpenTOC(f *testing.F) {
	f.Add(tocOf(`{"type":"symlink","name":"l","linkName":"f","modtime":"2020-01-01T00:00:00Z","xattrs":{"user.a":"Yg=="}},` +
		`{"type":"reg","name":"z","size":5000000,"offset":10,"endOffset":30,"chunkType":"zeros",SUM}`))
	f.Add(tocOf(`{"type":"reg","name":"f","size":8,"offset":10,"chunkSize":4,SUM},{"type":"chunk","name":"f","offset":20,"chunkOffset":4,SUM}`))
	f.Fuzz(func(t *testing.T, text string) {
		opened, err := index.Open(withTOC(text))
		if err != nil {
			return
		}
		var end int64
		for _, chunk := range opened.Chunks {
			require.GreaterOrEqual(t, chunk.BlobOffset, end)
			require.Positive(t, chunk.BlobLength)
			end = chunk.BlobOffset + int64(chunk.BlobLength)
		}
		require.LessOrEqual(t, end, int64(1000))
	})
}

func TestPodmanIsToldWhereEachSectionIs(t *testing.T) {
	blob, ref := write(t, sampleTar())
	sections, err := index.PodmanSections(bytes.NewReader(blob), ref)
	require.NoError(t, err)
	storedTOC, storedTarSplit := blob[sections.TOC.Offset:][:sections.TOC.StoredSize], blob[sections.TarSplit.Offset:][:sections.TarSplit.StoredSize]
	require.Equal(t, digest.FromBytes(storedTOC), sections.StoredTOCDigest)
	require.Len(t, decompress(t, storedTOC), int(sections.TOC.Size))
	require.Len(t, decompress(t, storedTarSplit), int(sections.TarSplit.Size))
	require.Contains(t, string(decompress(t, storedTOC)), digest.FromBytes(storedTarSplit).String())

	byPodmansDigest := open(t, blob, index.Ref{TOCDigest: sections.StoredTOCDigest, BlobSize: ref.BlobSize})
	require.Equal(t, open(t, blob, ref).Entries, byPodmansDigest.Entries)
	require.Equal(t, sampleFiles(), contents(t, blob, byPodmansDigest))

	blob, ref = write(t, harness.Tar(harness.File("f", 0o644, nil), harness.File("./f", 0o644, nil)))
	_, err = index.PodmanSections(bytes.NewReader(blob), ref)
	require.ErrorIs(t, err, index.ErrUnsupported)
}
