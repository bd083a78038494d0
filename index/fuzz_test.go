package index_test

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"runtime"
	"testing"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

func smallTar() []byte {
	file := harness.File("d/f", 0o644, []byte("content"))
	file.PAXRecords = map[string]string{"SCHILY.xattr.user.a": "b"}
	return harness.Tar(harness.Dir("d", 0o755), file, harness.Symlink("l", "d/f"))
}

// FuzzBlob trusts the digest that each blob claims for itself, so that mutated blobs pass verification and
// reach all the code that reads a blob.
func FuzzBlob(f *testing.F) {
	for _, write := range layouts {
		var ours bytes.Buffer
		_, err := write(&ours, bytes.NewReader(smallTar()), 1)
		require.NoError(f, err)
		f.Add(ours.Bytes(), int64(0))
	}
	var gzipped bytes.Buffer
	writer := estargz.NewWriterLevel(&gzipped, 0)
	appendErr := writer.AppendTar(bytes.NewReader(smallTar()))
	_, closeErr := writer.Close()
	require.NoError(f, errors.Join(appendErr, closeErr))
	f.Add(gzipped.Bytes(), int64(200))
	f.Fuzz(func(t *testing.T, data []byte, tailSize int64) {
		blob := bytes.NewReader(data)
		ref, err := index.DescribeAny(blob, blob.Size())
		if err != nil {
			return
		}
		ref.TailSize = tailSize
		_, _ = index.PodmanSections(blob, ref)
		opened, err := index.OpenAny(blob, ref)
		if err != nil {
			return
		}
		for _, c := range opened.Chunks {
			if piece, err := c.Decode(data[c.BlobOffset:][:c.BlobLength], nil); err == nil {
				require.Equal(t, c.SHA256, sha256.Sum256(piece))
			}
		}
		archive := index.Decompress(bytes.NewReader(data))
		defer archive.Close()
		_ = opened.Check(io.LimitReader(archive, 1<<20))
	})
}

// withChecksums fixes the checksum of each block that looks like a tar header, so that archive/tar accepts a
// mutated header.
func withChecksums(archive []byte) []byte {
	archive = bytes.Clone(archive)
	for rest := archive; len(rest) >= 512; rest = rest[512:] {
		if string(rest[257:262]) == "ustar" {
			copy(rest[148:], "        ")
			sum := 0
			for _, b := range rest[:512] {
				sum += int(b)
			}
			copy(rest[148:], fmt.Sprintf("%06o\x00", sum))
		}
	}
	return archive
}

// FuzzTar checks that any tar that is written decompresses unchanged, and that the index agrees with the tar.
func FuzzTar(f *testing.F) {
	f.Add(smallTar(), uint8(0))
	f.Add(smallTar(), uint8(1))
	f.Fuzz(func(t *testing.T, archive []byte, layout uint8) {
		archive = withChecksums(archive)
		listed, listErr := index.List(bytes.NewReader(archive))
		var blob bytes.Buffer
		ref, err := layouts[int(layout)%len(layouts)](&blob, bytes.NewReader(archive), 1)
		if err != nil {
			require.Error(t, listErr)
			return
		}
		unpacked, err := zstd.DecodeTo(nil, blob.Bytes())
		require.NoError(t, err)
		require.True(t, bytes.Equal(archive, unpacked))
		opened, err := index.OpenAny(bytes.NewReader(blob.Bytes()), ref)
		if listErr != nil {
			require.ErrorIs(t, err, index.ErrUnsupported, "%v", listErr)
			return
		}
		require.NoError(t, err)
		require.Len(t, opened.Entries, len(listed))
		require.NoError(t, opened.Check(bytes.NewReader(archive)))
		require.NoError(t, opened.CheckChunks(&blob))
	})
}

func TestAChunkIsNeverInflatedPastItsSize(t *testing.T) {
	var bomb bytes.Buffer
	encoder, err := zstd.NewWriter(&bomb, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(1<<20), zstd.WithEncoderConcurrency(1))
	require.NoError(t, err)
	for zeros := make([]byte, 1<<20); bomb.Len() < 8000; {
		_, err := encoder.Write(zeros)
		require.NoError(t, err)
	}
	require.NoError(t, encoder.Close())
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err = (&index.Chunk{Size: 100}).Decode(bomb.Bytes(), nil)
	runtime.ReadMemStats(&after)
	require.ErrorIs(t, err, index.ErrCorrupt)
	require.ErrorContains(t, err, "inflates past its limit of 100 bytes")
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(16<<20))
}
