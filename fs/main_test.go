package fs_test

import (
	"bytes"
	"errors"
	"flag"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/sys/userns"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// These tests read their own mounts. They use plain system calls or other processes to do so, because an
// os.File could deadlock the runtime.
func TestMain(m *testing.M) {
	if path := os.Getenv(mappedFileVariable); path != "" {
		printMapped(path)
		return
	}
	if flag.Parse(); flag.Lookup("test.fuzz").Value.String() != "" { // fuzz targets do not mount anything
		os.Exit(m.Run())
	}
	harness.MainWithMounts(m.Run)
}

func compress(t *testing.T, archive []byte) ([]byte, index.Ref) {
	t.Helper()
	var blob bytes.Buffer
	ref, err := index.Write(&blob, bytes.NewReader(archive), 1)
	require.NoError(t, err)
	return blob.Bytes(), ref
}

func openLayer(t *testing.T, source fetch.Source, ref index.Ref) *fs.Layer {
	t.Helper()
	cache, err := fetch.OpenCache(t.TempDir(), 0)
	require.NoError(t, err)
	layer, err := fs.OpenLayer(t.Context(), "the-layer", source, ref, cache)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, errors.Join(layer.Close(), cache.Close())) })
	return layer
}

func layerOf(t *testing.T, archive []byte) *fs.Layer {
	t.Helper()
	blob, ref := compress(t, archive)
	return openLayer(t, fetch.File(bytes.NewReader(blob)), ref)
}

func serve(t *testing.T, tree *fs.Tree, options fs.MountOptions) string {
	t.Helper()
	dir := t.TempDir()
	server, err := fs.Mount(dir, tree, options)
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, server.Unmount())
		<-server.Done()
	})
	return dir
}

// overlayOf returns the mount that containerd's snapshotter would give for lowers, which are listed lowest first.
func overlayOf(t *testing.T, lowers []string, upper string) []mount.Mount {
	t.Helper()
	if len(lowers) == 0 {
		return []mount.Mount{{Type: "bind", Source: upper, Options: []string{"rbind"}}}
	}
	topFirst := slices.Clone(lowers)
	slices.Reverse(topFirst)
	options := []string{"lowerdir=" + strings.Join(topFirst, ":"), "upperdir=" + upper, "workdir=" + t.TempDir(), "index=off"}
	if userns.RunningInUserNS() {
		options = append(options, "userxattr")
	}
	return []mount.Mount{{Type: "overlay", Source: "overlay", Options: options}}
}

// containerRoot mounts the lowers as a step would see them.
func containerRoot(t *testing.T, lowers []string) string {
	t.Helper()
	root := t.TempDir()
	require.NoError(t, mount.All(overlayOf(t, lowers, t.TempDir()), root))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(root, unix.MNT_DETACH)) })
	return root
}

func readFile(path string) (content []byte, err error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	buffer := make([]byte, 100_000)
	for {
		n, err := unix.Read(fd, buffer)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if n <= 0 {
			return content, err
		}
		content = append(content, buffer[:n]...)
	}
}

func list(t *testing.T, dir string) (names []string) {
	t.Helper()
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	require.NoError(t, err)
	defer unix.Close(fd)
	buffer := make([]byte, 1024)
	for {
		n, err := unix.Getdents(fd, buffer)
		require.NoError(t, err)
		if n == 0 {
			return slices.Sorted(slices.Values(names))
		}
		_, _, names = unix.ParseDirent(buffer[:n], -1, names)
	}
}
