package client

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	gofusefs "github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// faultVariable makes the server imitate a kernel that mishandles FUSE directories.
const faultVariable = "LAZYLAYER_TEST_FAULT"

// faultyNode forwards every operation to a real directory, except directory listings.
type faultyNode struct {
	*gofusefs.LoopbackNode
	errno syscall.Errno
}

func (n *faultyNode) WrapChild(_ context.Context, child gofusefs.InodeEmbedder) gofusefs.InodeEmbedder {
	return &faultyNode{child.(*gofusefs.LoopbackNode), n.errno}
}

func (n *faultyNode) OpendirHandle(context.Context, uint32) (gofusefs.FileHandle, uint32, syscall.Errno) {
	return n, 0, 0
}

func (n *faultyNode) Readdirent(context.Context) (*fuse.DirEntry, syscall.Errno) { return nil, n.errno }

func serveWithFault(fault string) error {
	listener, err := net.FileListener(os.NewFile(protocol.ListenerFD, "listener"))
	if err := errors.Join(err, syscall.FcntlFlock(protocol.LockFD, syscall.F_SETLK, &syscall.Flock_t{Type: syscall.F_WRLCK})); err != nil {
		return err
	}
	mux := http.NewServeMux()
	protocol.MountTars.Handle(mux, func(_ context.Context, mounts []protocol.TarMount) error {
		if fault == "death" {
			os.Exit(1)
		}
		for _, mount := range mounts {
			if err := mountWithFault(mount, map[string]syscall.Errno{"ENOSYS": syscall.ENOSYS}[fault]); err != nil {
				return err
			}
		}
		return nil
	})
	return protocol.NewServer(mux).Serve(listener)
}

func mountWithFault(mount protocol.TarMount, errno syscall.Errno) error {
	files, err := os.MkdirTemp(os.Args[2], "files")
	if err != nil {
		return err
	}
	extract := exec.Command("busybox", "tar", "-x", "-C", files)
	extract.Stdin = bytes.NewReader(mount.Tar)
	root, err := gofusefs.NewLoopbackRoot(files)
	if err := errors.Join(err, extract.Run()); err != nil {
		return err
	}
	// Avoid gofusefs.Mount, because it reads its own mount once.
	nodes := gofusefs.NewNodeFS(&faultyNode{root.(*gofusefs.LoopbackNode), errno}, &gofusefs.Options{})
	server, err := fuse.NewServer(nodes, mount.Dir, &fuse.MountOptions{DirectMountStrict: true, DisabledCapabilities: fuse.CAP_PASSTHROUGH})
	if err == nil {
		go server.Serve()
	}
	return err
}

func TestAKernelThatListsWronglyGetsExtraction(t *testing.T) {
	for fault, reason := range map[string]string{
		"ENOSYS":         "function not implemented",
		"empty listings": "two test layers show [dir/ dir/appended",
	} {
		t.Run(fault, func(t *testing.T) {
			t.Setenv(faultVariable, fault)
			c, _, described := start(t)
			chain := layer.Chain{described.Lazy()}
			err := c.Accepts(t.Context(), chain)
			require.Equal(t, layer.Unsupported, layer.FaultOf(err), err)
			require.ErrorContains(t, err, reason)
			report := c.table.Report(t.Context())
			require.False(t, report.Lazy)
			require.Equal(t, err.Error(), report.Reason)

			_, err = c.Mount(t.Context(), chain, []string{filepath.Join(c.stateDir.Name(), "mounted")})
			require.ErrorContains(t, err, reason, "a layer of an earlier run")
		})
	}
}

func TestADeathUnderTheProbeIsNotBlamedOnTheKernel(t *testing.T) {
	t.Setenv(faultVariable, "death")
	c, _, described := start(t)
	chain := layer.Chain{described.Lazy()}
	require.Equal(t, layer.ServerEnded, layer.FaultOf(c.Accepts(t.Context(), chain)))
	t.Setenv(faultVariable, "")
	require.NoError(t, c.Accepts(t.Context(), chain))
	require.True(t, c.table.Report(t.Context()).Lazy)
}

func TestTheProbePassesAndLeavesNothing(t *testing.T) {
	dir := filepath.Join(t.TempDir(), `a,b:c\d e`)
	require.NoError(t, ProbeOverlay(t.Context(), dir))
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	require.NoError(t, err)
	require.Empty(t, mounts)
	require.NoDirExists(t, probeDir(dir).path(""))
}
