package integration

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// overlayUnderTheProbe makes the start-up probe fail without needing a broken kernel.
// It mounts an overlay on the probe's directory, and overlayfs refuses another overlay as its upper directory.
const overlayUnderTheProbe = `cd "$HOME"; mkdir -p lower upper work state/lazylayer-v1/probe
mount -t overlay -o userxattr,lowerdir=lower,upperdir=upper,workdir=work none state/lazylayer-v1/probe`

func TestAFailedProbeMeansExtractionWithTheReason(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	daemon := start(t, harness.DaemonOptions{Wrapper: after(overlayUnderTheProbe)})
	build := s.build(daemon, readAll(""), s.cacheFlags(chunked)...)
	require.True(t, build.Printed(root) && build.Extracted(), build.Progress)
	const why = "overlayfs on FUSE does not work here: mounting the overlay"
	require.Contains(t, build.Progress, why)
	require.Contains(t, printed(t, "status", "--addr", daemon.Address), "lazy layers are off: "+why)
	require.Empty(t, fuseMounts(t, daemon))
}

var stateOnTmpfs = after(`mkdir "$HOME/state"; mount -t tmpfs none "$HOME/state"`)

func TestStateOnTmpfsIsLazy(t *testing.T) {
	if file, err := os.CreateTemp("/dev/shm", ""); err == nil {
		defer os.Remove(file.Name())
		defer file.Close()
		if errors.Is(unix.Fsetxattr(int(file.Fd()), "user.test", []byte("y"), 0), unix.EOPNOTSUPP) {
			t.Skip("tmpfs has no user xattrs before Linux 6.6")
		}
	}
	s := newScene(t)
	// Test opaque directories in a cached layer and in a new layer, because they need overlayfs's userxattr option.
	// COPY --link adds a merge.
	const cached = "RUN rm -r /base && mkdir /base && touch /base/cached\n"
	const rest = "RUN rm -r /app && mkdir /app && touch /app/new\nCOPY --link Dockerfile /base/linked\nRUN echo found /app/* /base/*\n" + printStamp
	stamp := stampOf(t, s.buildAndStop(s.ours(), s.dockerfile(cached), s.cacheFlags(chunked)...))
	daemon := start(t, harness.DaemonOptions{Wrapper: stateOnTmpfs})
	build := s.build(daemon, cached+rest, s.cacheFlags(chunked)...)
	requireLazyHit(t, build, stamp)
	const found = "found /app/new /base/cached /base/linked"
	require.True(t, build.Printed(found), build.Progress)

	build = s.build(s.stock(), cached+rest+"RUN echo again found /app/* /base/*", s.importFlags()...)
	require.True(t, build.Printed("again "+found), "the layers made on tmpfs: %s", build.Progress)

	require.Empty(t, failedChecks(t, append([]string{"rootlesskit"}, after("mount -t tmpfs none /tmp")...), "--root", "/tmp/state"))
}

func TestTmpfsWithoutXattrsIsNamed(t *testing.T) {
	t.Parallel()
	must(host.Path(harness.Lazylayerd))(t)
	refusing(t, unix.SYS_FSETXATTR, func() {
		onTmpfs := append([]string{"unshare", "--map-root-user", "--mount"}, after("mount -t tmpfs none /tmp")...)
		require.Contains(t, failedChecks(t, onTmpfs, "--root", "/tmp/state")["overlayfs"], "is on a tmpfs without user xattrs")
	})
}

func TestAStoppedFUSEServerHoldsUpOnlyThoseWhoReadItsLayers(t *testing.T) {
	s := newScene(t)
	stamp, debugAddress := s.fill(s.ours(), chunked), must(harness.FreeAddress())(t)
	daemon := start(t, harness.DaemonOptions{Flags: []string{"--debugaddr", debugAddress}})
	requireLazyHit(t, s.build(daemon, printStamp, s.importFlags()...), stamp)
	child, _ := fuseServer(t, daemon)
	require.NoError(t, syscall.Kill(child, syscall.SIGSTOP))

	// A build that waits for the FUSE server blocks until the server is killed after a minute, so time out sooner.
	daemon.Patience = 50 * time.Second
	programs, output := tempDir(t), t.TempDir()
	require.NoError(t, os.WriteFile(programs+"/busybox", must(os.ReadFile(must(exec.LookPath("busybox"))(t)))(t), 0o755))
	must(daemon.Build("FROM scratch\nCOPY --from=programs busybox /\n"+`RUN ["/busybox", "touch", "/ran"]`,
		"--local", "programs="+programs, "--opt", "context:programs=local:programs", "--output", "type=local,dest="+output))(t)
	require.FileExists(t, filepath.Join(output, "ran"))
	require.True(t, reported[status](t, "status", "--addr", daemon.Address).Lazy)
	require.Contains(t, get(t, "http://"+debugAddress+"/metrics"), "lazylayer_enabled 1")
	require.Contains(t, string(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", child)))(t)), "T (stopped)")

	require.NoError(t, syscall.Kill(child, syscall.SIGCONT))
	requireLazyHit(t, s.build(daemon, "RUN true\n"+printStamp, s.importFlags()...), stamp)
	require.NotContains(t, daemon.Log(), "FUSE server ended")
}
