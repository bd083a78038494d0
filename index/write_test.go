package index_test

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/containerd/stargz-snapshotter/estargz/zstdchunked"
	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"
	"github.com/vbatts/tar-split/tar/asm"
	"github.com/vbatts/tar-split/tar/storage"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

const chunkSize = 256 << 10

func sampleFiles() map[string][]byte {
	files := map[string][]byte{}
	for i, size := range []int{0, 1, 511, 512, chunkSize - 1, chunkSize, chunkSize + 1, 5*chunkSize + 77} {
		files[fmt.Sprintf("dir/file-%d", size)] = harness.Content(uint64(i), size)
	}
	return files
}

func sampleTar() []byte {
	entries := []harness.TarEntry{harness.Dir("dir", 0o755), harness.Symlink("link", "dir/file-1")}
	files := sampleFiles()
	for _, name := range slices.Sorted(maps.Keys(files)) {
		entries = append(entries, harness.File(name, 0o644, files[name]))
	}
	return harness.Tar(entries...)
}

var layouts = []func(blob io.Writer, tar io.Reader, level int) (index.Ref, error){index.Write, index.WriteShared}

func write(t *testing.T, archive []byte) ([]byte, index.Ref) {
	t.Helper()
	var blob bytes.Buffer
	ref, err := index.Write(&blob, bytes.NewReader(archive), 1)
	require.NoError(t, err)
	require.Equal(t, int64(blob.Len()), ref.BlobSize)
	return blob.Bytes(), ref
}

func decompress(t *testing.T, frames []byte) []byte {
	t.Helper()
	decoder, err := zstd.NewReader(nil)
	require.NoError(t, err)
	defer decoder.Close()
	data, err := decoder.DecodeAll(frames, nil)
	require.NoError(t, err)
	return data
}

// contents reads every regular file through the index.
func contents(t *testing.T, blob []byte, opened *index.Index) map[string][]byte {
	t.Helper()
	files := map[string][]byte{}
	for _, entry := range opened.Entries {
		if entry.Type != tar.TypeReg {
			continue
		}
		content := []byte{}
		for _, chunk := range opened.Chunks[entry.FirstChunk:entry.EndChunk] {
			require.Len(t, content, int(chunk.FileOffset))
			data, err := chunk.Decode(blob[chunk.BlobOffset:][:chunk.BlobLength], nil)
			require.NoError(t, err)
			content = append(content, data...)
		}
		if opened.SharesFrames {
			content = content[entry.ChunkOffset:][:entry.Size]
		}
		files[entry.Name] = content
	}
	return files
}

func TestBlobDecompressesToTheSameTar(t *testing.T) {
	headersOnly := []harness.TarEntry{harness.File("first", 0o644, []byte("x"))}
	for i := range 5000 {
		headersOnly = append(headersOnly, harness.Dir(fmt.Sprint("d", i), 0o755))
	}
	sample := sampleTar()
	for name, archive := range map[string][]byte{
		"files around the chunk size": sample,
		"no entries":                  harness.Tar(),
		"no bytes":                    {},
		"no end marker":               sample[:len(sample)-1024],
		"bytes after the end marker":  append(bytes.Clone(sample), harness.Content(1, 3<<20)...),
		"megabytes of headers":        harness.Tar(append(headersOnly, harness.File("last", 0o644, []byte("y")))...),
		"a repeated name":             harness.Tar(harness.File("a", 0o644, []byte("1")), harness.File("a", 0o644, []byte("2"))),
	} {
		t.Run(name, func(t *testing.T) {
			blob, ref := write(t, archive)
			require.Equal(t, digest.FromBytes(archive), digest.FromBytes(decompress(t, blob)))
			opened, err := index.Open(bytes.NewReader(blob), ref)
			require.NoError(t, err)
			want := contents(t, blob, opened)

			blob, ref = writeShared(t, archive)
			require.Equal(t, digest.FromBytes(archive), digest.FromBytes(decompress(t, blob)))
			opened = open(t, blob, ref)
			require.Equal(t, want, contents(t, blob, opened))
			require.NoError(t, opened.Check(bytes.NewReader(archive)))
		})
	}
}

func TestIndexGivesEveryFile(t *testing.T) {
	blob, ref := write(t, sampleTar())
	opened, err := index.Open(bytes.NewReader(blob), ref)
	require.NoError(t, err)
	require.Equal(t, sampleFiles(), contents(t, blob, opened))
}

func TestIndexKeepsHeadersExactly(t *testing.T) {
	name := "./" + strings.Repeat("long/", 60) + "\xff\xfe\x1b[0m"
	blob, ref := write(t, harness.Tar(
		harness.TarEntry{Header: tar.Header{
			Typeflag: tar.TypeChar, Name: name, Mode: 0o104751, Uid: 70000, Gid: 1 << 30, Devmajor: 8, Devminor: 300, Format: tar.FormatPAX,
			ModTime: time.Unix(1000, 123456789), AccessTime: time.Unix(2000, 1),
			PAXRecords: map[string]string{"SCHILY.xattr.user.b": "\x00\xff", "SCHILY.xattr.user.a": "1"},
		}},
		harness.TarEntry{Header: tar.Header{Typeflag: tar.TypeLink, Name: "/hard", Linkname: name, ModTime: time.Unix(-5, 0)}},
	))
	opened, err := index.Open(bytes.NewReader(blob), ref)
	require.NoError(t, err)
	require.Equal(t, []index.Entry{
		{
			Type: tar.TypeChar, Name: name, Mode: 0o4751, UID: 70000, GID: 1 << 30, DevMajor: 8, DevMinor: 300,
			ModTime: 1000123456789, AccessTime: 2000000000001,
			Xattrs: []index.Xattr{{Name: "user.a", Value: "1"}, {Name: "user.b", Value: "\x00\xff"}},
		},
		{Type: tar.TypeLink, Name: "/hard", LinkName: name},
	}, opened.Entries)
}

func TestSparseFileIsKeptButNotIndexed(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/holes", []byte("start"), 0o644))
	require.NoError(t, os.Truncate(dir+"/holes", 8<<20))
	for _, format := range []string{"pax", "gnu"} {
		archive, err := exec.Command("tar", "--create", "--sparse", "--format", format, "--directory", dir, "holes").Output()
		require.NoError(t, err)
		for _, write := range layouts {
			var blob bytes.Buffer
			ref, err := write(&blob, bytes.NewReader(archive), 1)
			require.NoError(t, err)
			require.Equal(t, archive, decompress(t, blob.Bytes()))
			_, err = index.OpenAny(bytes.NewReader(blob.Bytes()), ref)
			require.ErrorIs(t, err, index.ErrUnsupported)
			require.ErrorContains(t, err, `"holes" is a sparse file`)
		}
	}
}

func TestBlobDoesNotDependOnCoresOrReadSizes(t *testing.T) {
	var entries []harness.TarEntry
	sizes := rand.New(rand.NewPCG(1, 2))
	for i := range 60 {
		entries = append(entries, harness.File(fmt.Sprint(i), 0o644, harness.Content(uint64(i), sizes.IntN(1<<sizes.IntN(21)))))
	}
	archive := harness.Tar(entries...)
	digestOf := func(wrap func(io.Reader) io.Reader) digest.Digest {
		blobs := digest.SHA256.Digester()
		for _, write := range layouts {
			_, err := write(blobs.Hash(), wrap(bytes.NewReader(archive)), 1)
			require.NoError(t, err)
		}
		return blobs.Digest()
	}
	if os.Getenv("PRINT_BLOB_DIGEST") != "" {
		fmt.Println(digestOf(iotest.HalfReader))
		return
	}
	want := digestOf(func(r io.Reader) io.Reader { return r })
	for _, cores := range []string{"1", "7"} {
		again := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		again.Env = []string{"PRINT_BLOB_DIGEST=1", "GOMAXPROCS=" + cores}
		output, err := harness.Output(again)
		require.NoError(t, err)
		require.Contains(t, output, want.String())
	}
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestWriterHoldsABoundedPartOfAHugeFile(t *testing.T) {
	var header bytes.Buffer
	require.NoError(t, tar.NewWriter(&header).WriteHeader(&tar.Header{Name: "huge", Size: 5 << 30}))
	var read atomic.Int64
	zeros := readerFunc(func(p []byte) (int, error) {
		clear(p)
		read.Add(int64(len(p)))
		return len(p), nil
	})
	errFull := errors.New("disk full")
	stalled := writerFunc(func([]byte) (int, error) {
		for last := int64(-1); last != read.Load(); time.Sleep(200 * time.Millisecond) {
			last = read.Load()
		}
		return 0, errFull
	})
	_, err := index.Write(stalled, io.MultiReader(&header, zeros), 1)
	require.ErrorIs(t, err, errFull)
	require.Less(t, read.Load(), int64(2*runtime.GOMAXPROCS(0)+4)*(5<<20)/4)
	write(t, sampleTar()) // the failed Write has released its shared slots
}

func TestWriteRefusesWhatIsNoTar(t *testing.T) {
	for _, write := range layouts {
		_, err := write(io.Discard, bytes.NewReader(harness.Content(1, 4096)), 1)
		require.ErrorIs(t, err, tar.ErrHeader)
		_, err = write(io.Discard, bytes.NewReader(sampleTar()[:600_000]), 1)
		require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	}
}

func TestStargzReaderVerifiesAndReadsOurBlob(t *testing.T) {
	blob, ref := write(t, sampleTar())
	reader, err := estargz.Open(io.NewSectionReader(bytes.NewReader(blob), 0, ref.BlobSize), estargz.WithDecompressors(new(zstdchunked.Decompressor)))
	require.NoError(t, err)
	_, err = reader.VerifyTOC(ref.TOCDigest)
	require.NoError(t, err)
	for name, want := range sampleFiles() {
		file, err := reader.OpenFile(name)
		require.NoError(t, err)
		got := make([]byte, len(want))
		if len(want) > 0 {
			_, err = file.ReadAt(got, 0)
			require.NoError(t, err, name)
		}
		require.Equal(t, digest.FromBytes(want), digest.FromBytes(got), name)
	}
}

func TestTarSplitRebuildsTheTar(t *testing.T) {
	archive := append(sampleTar(), make([]byte, 4096)...)
	blob, ref := write(t, archive)
	opened, err := index.Open(bytes.NewReader(blob), ref)
	require.NoError(t, err)
	// The tar-split is the first skippable frame after the last chunk's frame.
	last := opened.Chunks[len(opened.Chunks)-1]
	frame := blob[last.BlobOffset+int64(last.BlobLength):]
	stored := frame[8:][:binary.LittleEndian.Uint32(frame[4:])]

	files := storage.NewBufferFileGetPutter()
	for name, content := range sampleFiles() {
		_, _, err := files.Put(name, bytes.NewReader(content))
		require.NoError(t, err)
	}
	rebuilt := digest.SHA256.Digester()
	require.NoError(t, asm.WriteOutputTarStream(files, storage.NewJSONUnpacker(bytes.NewReader(decompress(t, stored))), rebuilt.Hash()))
	require.Equal(t, digest.FromBytes(archive), rebuilt.Digest())
}

// A lost blob can be made again only by a release that writes the same bytes. Change these digests only on purpose,
// as for a new version of the zstd encoder.
func TestBlobsAreThoseOfEarlierReleases(t *testing.T) {
	perFile, _ := write(t, sampleTar())
	shared, _ := writeShared(t, sampleTar())
	require.EqualValues(t, "sha256:041182ec9772d6893013e1628895a9a940bc88a380594a05fa1aa50f9fe91461", digest.FromBytes(perFile))
	require.EqualValues(t, "sha256:06e4f2501c643c25b580ca1b385bc087e59c120e2f2bc208bbab8e45f61cfd97", digest.FromBytes(shared))
}
