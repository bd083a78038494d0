package index_test

import (
	"archive/tar"
	"bytes"
	"io"
	"slices"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestListFindsEveryFileUnderEachCompression(t *testing.T) {
	archive := append(sampleTar(), "what follows the end marker"...)
	encoder, err := zstd.NewWriter(nil)
	require.NoError(t, err)
	for name, blob := range map[string][]byte{
		"none":             archive,
		"gzip":             harness.Gzip(archive),
		"two gzip members": slices.Concat(harness.Gzip(archive[:1000]), harness.Gzip(archive[1000:])),
		"zstd":             encoder.EncodeAll(archive, nil),
	} {
		t.Run(name, func(t *testing.T) {
			var seen bytes.Buffer
			entries, err := index.List(io.TeeReader(index.Decompress(bytes.NewReader(blob)), &seen))
			require.NoError(t, err)
			require.True(t, bytes.Equal(archive, seen.Bytes()), "the tar was not read to its last byte")
			found := map[string][]byte{}
			for _, entry := range entries {
				if entry.Type == tar.TypeReg {
					found[entry.Name] = archive[entry.TarOffset:][:entry.Size]
				}
			}
			require.Equal(t, sampleFiles(), found)

			_, err = index.List(index.Decompress(bytes.NewReader(blob[:len(blob)/2])))
			require.ErrorIs(t, err, io.ErrUnexpectedEOF)
		})
	}
}

func open(t *testing.T, blob []byte, ref index.Ref) *index.Index {
	t.Helper()
	opened, err := index.OpenAny(bytes.NewReader(blob), ref)
	require.NoError(t, err)
	return opened
}

func TestCheckFindsAnyDisagreementWithTheTar(t *testing.T) {
	first, second := harness.File("a", 0o644, harness.Content(1, chunkSize+1)), harness.Symlink("b", "a")
	first.PAXRecords = map[string]string{"SCHILY.xattr.user.note": "x"}
	honest := harness.Tar(first, second)
	blob, ref := write(t, honest)
	opened := open(t, blob, ref)
	require.NoError(t, opened.Check(bytes.NewReader(honest)))

	otherContent, otherMode := first, first
	otherContent.Content, otherMode.Mode = harness.Content(2, chunkSize+1), 0o4755
	for name, archive := range map[string][]byte{
		"content":       harness.Tar(otherContent, second),
		"mode":          harness.Tar(otherMode, second),
		"link target":   harness.Tar(first, harness.Symlink("b", "c")),
		"an entry less": harness.Tar(first),
		"an entry more": harness.Tar(first, second, harness.Dir("c", 0o755)),
	} {
		require.ErrorIs(t, opened.Check(bytes.NewReader(archive)), index.ErrCorrupt, name)
	}
}
