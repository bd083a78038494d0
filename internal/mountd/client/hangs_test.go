package client

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// holdAtExit makes one thread of our own server survive SIGKILL until the test ends, as a thread that is stuck in the
// kernel does. A traced thread stops just before it would close its files.
func holdAtExit(t *testing.T, server int) {
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", server))
	require.NoError(t, err)
	thread := server
	for i := 0; thread == server; i++ {
		thread, _ = strconv.Atoi(threads[i].Name())
	}
	attached := make(chan syscall.Errno)
	go func() {
		runtime.LockOSThread() // the tracer's thread ends with this goroutine, which releases the server
		_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SEIZE, uintptr(thread), 0, unix.PTRACE_O_TRACEEXIT, 0, 0)
		attached <- errno
		<-t.Context().Done()
	}()
	require.Zero(t, <-attached)
}

func TestAHungServerThatCannotBeKilledIsReplaced(t *testing.T) {
	hungAfter = 3 * time.Second
	t.Cleanup(func() { hungAfter = time.Minute })
	c, _, described := start(t)
	chain, dir := layer.Chain{described.Lazy()}, filepath.Join(c.stateDir.Name(), "mounted")
	instance, err := c.Mount(t.Context(), chain, []string{dir})
	require.NoError(t, err)
	hung := c.current
	require.NoError(t, hung.command.Process.Signal(syscall.SIGSTOP))
	require.NoError(t, unix.Waitid(unix.P_PID, hung.command.Process.Pid, &unix.Siginfo{}, unix.WSTOPPED|unix.WNOWAIT, nil))
	holdAtExit(t, hung.command.Process.Pid)

	read := make(chan error, 1)
	go func() {
		_, err := os.ReadFile(dir + "/file")
		read <- err
	}()
	select {
	case err := <-read:
		require.Error(t, err)
		require.NotErrorIs(t, err, os.ErrNotExist, "the layer must not look empty")
	case <-time.After(time.Minute):
		require.Fail(t, "the reader still waits")
	}
	require.ErrorContains(t, instance.Check(), "stuck in the kernel")

	_, err = c.Mount(t.Context(), chain, []string{dir})
	require.NoError(t, err)
	data, err := os.ReadFile(dir + "/file")
	require.NoError(t, err)
	require.Len(t, data, 2<<20)
}
