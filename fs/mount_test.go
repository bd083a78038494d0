package fs_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os/exec"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

type countingSource struct {
	fetch.Source
	requests, bytes atomic.Int64
}

func (s *countingSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	s.requests.Add(1)
	s.bytes.Add(length)
	return s.Source.ReadRange(ctx, offset, length)
}

func stackOf(t *testing.T, blob []byte, ref index.Ref) (*fs.Tree, *countingSource) {
	t.Helper()
	source := &countingSource{Source: fetch.File(bytes.NewReader(blob))}
	tree, err := fs.Stack(nil, openLayer(t, source, ref))
	require.NoError(t, err)
	return tree, source
}

func TestProgramsRunAndWriteThroughOverlayfs(t *testing.T) {
	busybox, err := harness.BusyboxLayer()
	require.NoError(t, err)
	data := harness.Content(1, 1<<20)
	many := entries{harness.File("data", 0o644, data), harness.File("secret", 0o600, []byte("x"))}
	for i := range 1000 {
		many = append(many, harness.File(fmt.Sprint("many/", i), 0o644, nil))
	}
	base, err := fs.Stack(nil, layerOf(t, busybox))
	require.NoError(t, err)
	top, err := fs.Stack(base, layerOf(t, harness.Tar(many...)))
	require.NoError(t, err)
	root := containerRoot(t, []string{serve(t, base, fs.MountOptions{}), serve(t, top, fs.MountOptions{})})

	output, err := harness.Output(exec.Command("/usr/sbin/chroot", root, "/bin/sh", "-ec", `
		echo more >> /data; sha256sum < /data; tail -c +262140 /data | head -c 10; echo
		rm /many/7; ls -a /many | wc -l; cp -a /many /copy; find /copy | wc -l`))
	require.NoError(t, err)
	require.Equal(t, fmt.Sprintf("%s  -\n%s\n1001\n1000\n", digest.FromBytes(append(bytes.Clone(data), "more\n"...)).Encoded(), data[262139:][:10]), output)
}

func TestMountIsReadOnlyAndChecksPermissions(t *testing.T) {
	blob, ref := compress(t, harness.Tar(harness.File("open", 0o644, []byte("open")), harness.File("secret", 0o600, []byte("x"))))
	tree, _ := stackOf(t, blob, ref)
	dir := serve(t, tree, fs.MountOptions{})
	require.ErrorIs(t, unix.Mkdir(dir+"/new", 0o755), unix.EROFS)
	output, err := harness.Output(exec.Command("/usr/bin/env", "-C", dir, "/usr/bin/setpriv", "--reuid=1", "--regid=1", "--clear-groups", "/bin/cat", "open", "secret"))
	require.ErrorContains(t, err, "secret: Permission denied")
	require.Equal(t, "open", output)
}

func TestOnlyTouchedChunksAreFetchedAndOnlyOnce(t *testing.T) {
	blob, ref := compress(t, harness.Tar(harness.File("before", 0o644, harness.Content(1, 4<<20)), file("small"), harness.File("after", 0o644, harness.Content(2, 4<<20))))
	tree, source := stackOf(t, blob, ref)
	dir := serve(t, tree, fs.MountOptions{})
	require.Len(t, list(t, dir), 3)
	require.EqualValues(t, 1, source.requests.Load(), "listing needs the index alone")
	for range 3 {
		content, err := readFile(dir + "/small")
		require.NoError(t, err)
		require.Equal(t, "content of small", string(content))
	}
	require.EqualValues(t, 2, source.requests.Load())
	require.Less(t, source.bytes.Load(), int64(4096))
}

func TestPrefetchFollowsSymlinksAsAContainerWould(t *testing.T) {
	blob, ref := compress(t, harness.Tar(
		file("usr/bin/dash"), harness.Symlink("usr/bin/sh", "../../../etc/shell"), harness.Symlink("etc/shell", "/bin/./dash"),
		harness.Symlink("bin", "usr/bin"), harness.Symlink("loop", "loop"), harness.File("large", 0o644, harness.Content(1, 5<<20))))
	tree, source := stackOf(t, blob, ref)
	tree.Prefetch([]string{"/bin/sh", "/missing", "/loop", "/usr", "/large", "/usr/bin/dash/x"})
	require.Eventually(t, func() bool { return source.requests.Load() == 2 }, 10*time.Second, time.Millisecond)
	_, err := readFile(serve(t, tree, fs.MountOptions{}) + "/usr/bin/dash")
	require.NoError(t, err)
	require.EqualValues(t, 2, source.requests.Load())
}

func TestCorruptChunkIsAnErrorThatNamesLayerAndFile(t *testing.T) {
	blob, ref := compress(t, harness.Tar(harness.File("damaged", 0o644, harness.Content(1, 100_000)), file("sound")))
	blob[20_000] ^= 1
	tree, _ := stackOf(t, blob, ref)
	causes := make(chan error, 100)
	dir := serve(t, tree, fs.MountOptions{OnReadError: func(err error) { causes <- err }})
	content, err := readFile(dir + "/damaged")
	require.ErrorIs(t, err, unix.EIO)
	require.Empty(t, content)
	cause := <-causes
	require.ErrorIs(t, cause, index.ErrCorrupt)
	require.ErrorContains(t, cause, `layer the-layer: file "damaged"`)
	_, err = readFile(dir + "/sound")
	require.NoError(t, err)
}

func TestAnsweringOpenKeepsTheKernelsCache(t *testing.T) {
	fs.AnswerOpen(t, true)
	data := harness.Content(1, 1<<20)
	tree, err := fs.Stack(nil, layerOf(t, harness.Tar(harness.File("data", 0o644, data))))
	require.NoError(t, err)
	var reads atomic.Int32
	path := serve(t, tree, fs.MountOptions{IsWarmer: func(uint32) bool { return reads.Add(1) < 0 }}) + "/data"
	for _, isCached := range []bool{false, true} {
		got, err := readFile(path)
		require.NoError(t, err)
		require.Equal(t, data, got)
		require.Equal(t, isCached, reads.Swap(0) == 0)
	}
}
