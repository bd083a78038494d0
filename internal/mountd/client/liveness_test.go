package client

import (
	"context"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/layer"
)

func TestAStoppedServerIsNeitherWaitedForNorTakenForDead(t *testing.T) {
	c, _, described := start(t)
	instance, err := c.Mount(t.Context(), layer.Chain{described.Lazy()}, []string{filepath.Join(c.stateDir.Name(), "mounted")})
	require.NoError(t, err)
	server, survived := c.current.command.Process, c.Guard()
	require.NoError(t, server.Signal(syscall.SIGSTOP))
	require.NoError(t, unix.Waitid(unix.P_PID, server.Pid, &unix.Siginfo{}, unix.WSTOPPED|unix.WNOWAIT, nil))

	// If any of these calls waited for the stopped server, it would block until the server was killed as hung.
	require.Nil(t, instance.Check())
	require.True(t, c.table.Report(context.Background()).Lazy)
	require.NoError(t, c.DropAllBut(context.Background(), nil))
	require.NoError(t, survived())
	require.False(t, c.current.hasEnded())
}

func TestADeathIsKnownAsSoonAsAReaderCanSeeIt(t *testing.T) {
	c, _, described := start(t)
	dir := filepath.Join(c.stateDir.Name(), "mounted")
	for range 20 {
		_, err := c.Mount(t.Context(), layer.Chain{described.Lazy()}, []string{dir})
		require.NoError(t, err)
		survived := c.Guard()
		require.NoError(t, c.current.command.Process.Kill())
		for unix.Statfs(dir, &unix.Statfs_t{}) == nil { // the kernel asks the server each time
			runtime.Gosched()
		}
		require.Equal(t, layer.ServerEnded, layer.FaultOf(survived()))
	}
}
