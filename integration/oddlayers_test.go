package integration

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// pushLazy pushes busybox and the tars as an image with indexes, and returns a FROM line for the image.
func (s *scene) pushLazy(name string, tars ...[]byte) (from string) {
	require.NoError(s, s.registry.PushImage(name, ocispec.ImageConfig{}, append([][]byte{must(harness.BusyboxLayer())(s.T)}, tars...)...))
	convert(s.T, s.ref(name), s.ref(name))
	return "FROM " + s.ref(name) + "\n"
}

// filesOf runs a build and returns a description of the resulting files.
func filesOf(t *testing.T, daemon *harness.Daemon, dockerfile string, flags ...string) (string, harness.Build) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "root.tar")
	build := must(daemon.Build(dockerfile, append(slices.Clone(flags), "--output", "type=tar,dest="+path)...))(t)
	return describeTar(t, path), build
}

func textFile(name string) harness.TarEntry { return harness.File(name, 0o644, []byte(name+"\n")) }

func TestWritingIntoAnOpaqueDirectoryLosesNoFile(t *testing.T) {
	s := newScene(t)
	dockerfile := s.pushLazy("opaque",
		harness.Tar(harness.Dir("d", 0o755), textFile("d/hidden")),
		harness.Tar(harness.Dir("d", 0o755), textFile("d/.wh..wh..opq"), textFile("d/kept"), harness.Dir("d/sub", 0o755), textFile("d/sub/kept")),
	) + "RUN echo new > /d/new && echo new > /d/sub/new\n"
	want, _ := filesOf(t, s.stock(), dockerfile)
	require.Contains(t, want, "d/sub/kept")
	require.NotContains(t, want, "hidden")
	must(s.ours().Build(dockerfile, s.cacheFlags(chunked)...))(t)
	for _, daemon := range []*harness.Daemon{s.ours(), s.stock()} {
		got, build := filesOf(t, daemon, dockerfile, s.importFlags()...)
		require.Equal(t, want, got)
		_, executed := build.Runs()
		require.Zero(t, executed)
	}
}

func TestNothingOutsideALayerIsTouched(t *testing.T) {
	s := newScene(t)
	outside := tempDir(t) // the daemon's user can write to this directory
	require.NoError(t, os.WriteFile(outside+"/secret", []byte("of the host"), 0o666))
	up := strings.Repeat("../", 20)
	from := s.pushLazy("escaping",
		harness.Tar(textFile(up+outside+"/named"), harness.Symlink("absolute", outside), harness.Symlink("relative", up+outside), harness.Symlink("peek", outside+"/secret")),
		harness.Tar(harness.Symlink("own", outside), textFile("own/written"), textFile("own/.wh.secret")),
		harness.Tar(textFile("absolute/below"), textFile("relative/secret")))
	want, _ := filesOf(t, s.stock(), from)
	daemon := s.impatient()
	got, build := filesOf(t, daemon, from)
	require.Equal(t, want, got)
	require.Contains(t, build.Progress, "4 layers mounted lazily")
	awaitNative(t, daemon, 1)
	got, _ = filesOf(t, daemon, from)
	require.Equal(t, want, got)

	linking := s.pushLazy("linking", harness.Tar(harness.TarEntry{Header: tar.Header{Typeflag: tar.TypeLink, Name: "link", Linkname: up + outside + "/secret"}}))
	s.requireSameFailureAsStock(daemon, linking+"RUN cat /link", "no such file or directory")
	require.Len(t, must(os.ReadDir(outside))(t), 1)
	require.Equal(t, "of the host", string(must(os.ReadFile(outside+"/secret"))(t)))
}

func (s *scene) requireSameFailureAsStock(daemon *harness.Daemon, dockerfile, cause string) {
	s.Helper()
	for _, daemon := range []*harness.Daemon{s.stock(), daemon} {
		build, err := daemon.Build(dockerfile)
		requireFailure(s.T, build, err, cause)
	}
}

func TestAnOwnerOutsideTheNamespaceFailsAsInStock(t *testing.T) {
	s := newScene(t)
	foreign := textFile("foreign")
	foreign.Uid = 70_000_000
	s.requireSameFailureAsStock(s.ours(), s.pushLazy("foreign", harness.Tar(foreign))+"RUN ls -l /foreign", "UID 70000000")
}

// sparseLayer returns a layer with the 8 MiB sparse file "holes". Everything after the file's first word is a hole.
func sparseLayer(t *testing.T) []byte {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/holes", []byte("start"), 0o644))
	require.NoError(t, os.Truncate(dir+"/holes", 8<<20))
	return must(exec.Command("tar", "--create", "--sparse", "--format=pax", "--owner=0", "--group=0", "--directory", dir, "holes").Output())(t)
}

func TestSparseFilesAreAsInStock(t *testing.T) {
	s := newScene(t)
	from := s.pushLazy("sparse", sparseLayer(t))
	want, _ := filesOf(t, s.stock(), from)
	got, build := filesOf(t, s.ours(), from)
	require.Equal(t, want, got)
	require.Contains(t, build.Progress, `"holes" is a sparse file`)
}

// pushBlob pushes an image of busybox and the given zstd blob, whose descriptor claims that it has an index.
func (s *scene) pushBlob(name string, archive, blob []byte, tocDigest digest.Digest) (from string, layer digest.Digest) {
	from = s.pushLazy(name, archive)
	manifest := must(s.registry.Manifest(name, "latest"))(s.T).Manifest
	manifest.Layers[1] = must(s.registry.PutBlob(name, ocispec.MediaTypeImageLayerZstd, blob))(s.T)
	manifest.Layers[1].Annotations = map[string]string{tocAnnotation: tocDigest.String()}
	require.NoError(s, s.registry.PutManifest(name, "latest", manifest))
	return from, manifest.Layers[1].Digest
}

func TestALayerWhoseIndexLiesIsDiscardedOnceThatIsKnown(t *testing.T) {
	s := newScene(t)
	// Combine one blob's first frame, which holds only the first tar header, with the rest of another blob.
	// The false name must compress to the same length as the true name.
	write := func(name string) (archive, blob []byte, opened *index.Index) {
		var buffer bytes.Buffer
		archive = harness.Tar(harness.File(name, 0o644, []byte("content")))
		ref := must(index.Write(&buffer, bytes.NewReader(archive), 1))(t)
		return archive, buffer.Bytes(), must(index.Open(bytes.NewReader(buffer.Bytes()), ref))(t)
	}
	archive, honest, truth := write("d/true")
	var from string
	var layer digest.Digest
	for n := 100; from == ""; n++ {
		require.Less(t, n, 1000)
		if _, lying, lie := write(fmt.Sprint("d/x", n)); lie.Chunks[0].BlobOffset == truth.Chunks[0].BlobOffset {
			from, layer = s.pushBlob("lying", archive, slices.Concat(honest[:lie.Chunks[0].BlobOffset], lying[lie.Chunks[0].BlobOffset:]), lie.Ref.TOCDigest)
		}
	}
	_, stderr, status := lazylayerd(t, "verify", s.ref("lying"))
	require.Equal(t, 1, status, stderr)

	options := harness.DaemonOptions{Dir: tempDir(t)}
	daemon, listing := start(t, options), from+"RUN ls /d > /listing\nRUN cat /listing"
	require.False(t, must(daemon.Build(listing))(t).Printed("true"), "only the whole blob can show the lie")
	require.NoError(t, daemon.AwaitLog("layer "+layer.String()+" is discarded", 1, time.Minute))
	for range 2 {
		build := must(daemon.Build(listing))(t)
		require.True(t, build.Printed("true"), "nothing that was built on the lie may be a hit:\n%s", build.Progress)
		require.Contains(t, build.Progress, "its index disagrees with its tar")
		pruneAll(t, daemon)
		require.NoError(t, daemon.Stop())
		daemon = start(t, options)
	}
}

func TestAnIndexPastALimitCostsLittleAndIsNamed(t *testing.T) {
	s := newScene(t)
	archive := harness.Tar(textFile("sound"))
	toc := `{"version":1,"entries":[` + strings.Repeat(`{"type":"dir","name":"d"},`, 4<<20) + `{}]}`
	skippable := func(blob, payload []byte) []byte {
		return append(binary.LittleEndian.AppendUint32(append(blob, 0x50, 0x2a, 0x4d, 0x18), uint32(len(payload))), payload...)
	}
	blob, stored := zstd.EncodeTo(nil, archive), zstd.EncodeTo(nil, []byte(toc))
	var footer []byte
	for _, field := range []int{len(blob) + 8, len(stored), len(toc), 1} {
		footer = binary.LittleEndian.AppendUint64(footer, uint64(field))
	}
	from, _ := s.pushBlob("huge", archive, skippable(skippable(blob, stored), append(footer, "GnUlInUx"...)), digest.FromString(toc))

	// Decoding those entries would take 570 MB, so limit the FUSE server's memory to less.
	daemon := s.ours()
	child, _ := fuseServer(t, daemon)
	must(harness.Output(host.Command("prlimit", fmt.Sprint("--pid=", child), fmt.Sprint("--data=", 400<<20))))(t)
	build := must(daemon.Build(from + "RUN cat /sound"))(t)
	requireLazyHit(t, build, "sound")
	require.Contains(t, build.Progress, "entries and chunks exceed the limit of 4194304")
}
