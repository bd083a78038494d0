package writable_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/hanwen/go-fuse/v2/posixtest"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// serveVariable makes the test binary serve an empty tree, because a process that uses its own mount can deadlock.
const serveVariable = "LAZYLAYER_TEST_SERVE"

func TestMain(m *testing.M) {
	dir := os.Getenv(serveVariable)
	if dir == "" {
		harness.MainWithMounts(m.Run)
		return
	}
	root := &writable.Inode{Number: 1, Mode: unix.S_IFDIR | 0o777, Links: 2}
	_, err := writable.Mount(dir+"/mounted", root, writable.Options{LocalPath: dir + "/data"})
	fmt.Println(err)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func mount(t *testing.T) (mounted, data string) {
	dir := t.TempDir()
	mounted = filepath.Join(dir, "mounted")
	require.NoError(t, os.Mkdir(mounted, 0o700))
	server := exec.Command("/proc/self/exe")
	server.Env, server.Stderr = append(os.Environ(), serveVariable+"="+dir), os.Stderr
	input, err := server.StdinPipe()
	require.NoError(t, err)
	output, err := server.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	outcome, _ := bufio.NewReader(output).ReadString('\n')
	require.Equal(t, "<nil>\n", outcome)
	t.Cleanup(func() {
		require.NoError(t, unix.Unmount(mounted, unix.MNT_DETACH))
		require.NoError(t, input.Close())
		require.NoError(t, server.Wait())
	})
	return mounted, dir + "/data"
}

func TestPOSIX(t *testing.T) {
	for name, test := range posixtest.All {
		if name == "FcntlFlockLocksFile" { // it expects a process to conflict with its own lock, and so fails on a disk too
			continue
		}
		t.Run(name, func(t *testing.T) {
			mounted, _ := mount(t)
			test(t, mounted)
		})
	}
}

func TestOverwrittenBytesGoBackToTheDiskUnlessTheyArePinned(t *testing.T) {
	mounted, data := mount(t)
	const size = 20 << 20
	allocatedAfterWrites := func() int64 {
		for range 5 {
			require.NoError(t, os.WriteFile(mounted+"/file", harness.Content(1, size), 0o644))
		}
		var stat unix.Stat_t
		require.NoError(t, unix.Stat(data, &stat))
		return stat.Blocks * 512
	}
	pinned, err := writable.Pin(data)
	require.NoError(t, err)
	require.GreaterOrEqual(t, allocatedAfterWrites(), int64(5*size))
	require.NoError(t, pinned.Close())
	require.Less(t, allocatedAfterWrites(), int64(3*size))
	content, err := os.ReadFile(mounted + "/file")
	require.NoError(t, err)
	require.True(t, string(harness.Content(1, size)) == string(content))
}

func TestFilesAreAsOldAsThoseOnDiskThatWereWrittenAroundThem(t *testing.T) {
	mounted, data := mount(t)
	var last unix.Stat_t
	for i := range 400 {
		path := []string{mounted + "/file", data + ".other"}[i%2]
		require.NoError(t, os.WriteFile(path, []byte("x"), 0o644))
		var stat unix.Stat_t
		require.NoError(t, unix.Stat(path, &stat))
		require.GreaterOrEqual(t, stat.Mtim.Nano(), last.Mtim.Nano(), path)
		last = stat
	}
}
