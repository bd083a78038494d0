package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/harness"
)

type cost struct {
	Bytes, Requests int64
	WaitedSeconds   float64
}

// status is what `lazylayerd status --json` prints.
type status struct {
	Lazy   bool
	Layers []struct {
		Digest      digest.Digest
		Size        int64
		Way, Reason string
		cost
	}
	Total        cost
	ReadFailures int
}

// waysOf lists how the layers that were used are served, sorted.
func waysOf(report status) string {
	var ways []string
	for _, layer := range report.Layers {
		if layer.Way != "unused" {
			ways = append(ways, layer.Way)
		}
	}
	slices.Sort(ways)
	return strings.Join(ways, " ")
}

func TestStatusMetricsAndProgressAgreeWithTheWire(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	debugAddress := must(harness.FreeAddress())(t)
	daemon := start(t, harness.DaemonOptions{Flags: []string{"--debugaddr", debugAddress}})
	build := s.build(daemon, "RUN cat /app/big > /dev/null", s.importFlags()...)
	require.Equal(t, 1, build.TimesDone("lazylayer: 4 layers mounted lazily"), build.Progress)

	report, metrics := reported[status](t, "status", "--addr", daemon.Address), get(t, "http://"+debugAddress+"/metrics")
	traffic := s.link.TakeTraffic()
	require.True(t, report.Lazy)
	require.Equal(t, "lazy lazy lazy lazy", waysOf(report))
	require.InDelta(t, traffic.BytesDown, report.Total.Bytes, 100_000)
	for _, layer := range report.Layers {
		requests := slices.DeleteFunc(slices.Clone(traffic.Requests), func(r harness.Request) bool { return !strings.HasSuffix(r.URI, layer.Digest.String()) })
		require.Len(t, requests, int(layer.Requests))
		if layer.Digest == s.bigLayer().Digest {
			require.Greater(t, layer.Bytes, int64(24_000_000))
			require.Positive(t, layer.WaitedSeconds)
		}
	}
	for _, line := range []string{"enabled 1", `layers_total{way="lazy"} 4`, fmt.Sprint("requests_total ", report.Total.Requests), "read_failures_total 0"} {
		require.Contains(t, metrics, "\nlazylayer_"+line+"\n")
	}
	require.Regexp(t, s.bigLayer().Digest.Encoded()[:12]+` .* lazy +it has an index`, printed(t, "status", "--root", daemon.StateDir))

	require.NoError(t, s.registry.PushImage("plain", ocispec.ImageConfig{}, harness.Tar(harness.File("plain", 0o644, nil))))
	build = must(daemon.Build("FROM scratch\nCOPY --from=" + s.ref("plain") + " /plain /"))(t)
	require.Contains(t, build.Progress, "lazylayer: 1 layer downloaded and mounted without extraction, as is usual for layers with no index")

	requireRefusal(t, 1, "is not lazylayerd", "status", "--addr", s.stock().Address)
	requireRefusal(t, 1, "no builder answers", "status", "--root", t.TempDir())
}

// failedChecks runs doctor as the non-root user, at the end of a shell script.
func failedChecks(t *testing.T, wrapper []string, arguments ...string) map[string]string {
	t.Helper()
	dir := tempDir(t)
	stdout, stderr, exit := finish(t, host.Command(slices.Concat(wrapper, []string{must(host.Path(harness.Lazylayerd))(t), "doctor", "--json", "--root", dir + "/state"}, arguments)...))
	report := decode[struct {
		Checks []struct {
			Name, Detail, Remedy string
			OK                   bool
		}
	}](t, []byte(stdout))
	require.GreaterOrEqual(t, len(report.Checks), 6)
	failed := map[string]string{}
	for _, check := range report.Checks {
		if !check.OK {
			require.NotEmpty(t, check.Remedy)
			failed[check.Name] = check.Detail + ": " + check.Remedy
		}
	}
	require.Equal(t, min(len(failed), 1), exit, stderr)
	require.Empty(t, must(os.ReadDir(dir))(t))
	return failed
}

func TestDoctor(t *testing.T) {
	s := newScene(t)
	require.Empty(t, failedChecks(t, nil, s.ref("base")))
	require.Empty(t, failedChecks(t, []string{"rootlesskit"}))

	inside := func(script string) []string { return append([]string{"rootlesskit"}, after(script)...) }
	overlay := tempDir(t)
	must(harness.Output(host.Command("mkdir", overlay+"/lower", overlay+"/upper", overlay+"/work", overlay+"/merged")))(t)
	ignoresRanges := s.front(func(r *http.Request) { r.Header.Del("Range") })
	for _, c := range []struct {
		check, want        string
		wrapper, arguments []string
	}{
		{check: "FUSE", want: "--device /dev/fuse", wrapper: inside("mount -t tmpfs none /dev; touch /dev/null")},
		{check: "subordinate IDs", want: "has only 1 IDs", wrapper: []string{"unshare", "--map-root-user"}},
		{check: "programs", want: "make room", wrapper: inside("ulimit -f 1000")},
		{check: "runc", want: "install the package runc", wrapper: []string{"rootlesskit", "env", "PATH=/nonexistent"}},
		{check: "range requests", want: "answer Range with 206", arguments: []string{ignoresRanges + "/base"}},
		{check: "range requests", want: "no such repository or tag", arguments: []string{s.ref("base:nothing")}},
		{
			check: "overlayfs", want: "--root on ext4", arguments: []string{"--root", filepath.Join(overlay, "merged")},
			wrapper: inside("cd " + overlay + "; mount -t overlay -o userxattr,lowerdir=lower,upperdir=upper,workdir=work none merged"),
		},
	} {
		failed := failedChecks(t, c.wrapper, c.arguments...)
		require.Contains(t, failed[c.check], c.want, failed)
		if c.check == "FUSE" || c.check == "overlayfs" {
			require.Contains(t, failed["programs"], "not tried")
			delete(failed, "programs")
		}
		require.Len(t, failed, 1)
	}

	// The limit applies only to the test's own user namespace, in which doctor runs unprivileged.
	failed := failedChecks(t, append(inside("echo 0 > /proc/sys/user/max_user_namespaces"), "setpriv", "--reuid=1000", "--regid=1000", "--clear-groups", "env", "TMPDIR=/tmp"), "--root", "/tmp/state")
	require.Contains(t, failed["user namespaces"], "sysctl user.max_user_namespaces")
}

// refusing runs check on a thread whose children get EPERM from one system call, as under Docker's default profile.
func refusing(t *testing.T, call uint32, check func()) {
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	// The filter cannot be removed from the thread. The thread must never exit, because that would kill the daemons
	// that other tests have started from it.
	run := make(chan func())
	go func() {
		runtime.LockOSThread()
		for task := range run {
			task()
		}
	}()
	done := make(chan syscall.Errno)
	run <- func() {
		_ = unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) // the next call fails without it
		program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		_, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(program)))
		if errno == 0 {
			check()
		}
		done <- errno
	}
	require.Zero(t, <-done)
}

func TestDoctorNamesSeccomp(t *testing.T) {
	t.Parallel()
	must(host.Path(harness.Lazylayerd))(t)
	var stdout string
	var exit int
	refusing(t, unix.SYS_MOUNT, func() { stdout, _, exit = lazylayerd(t, "doctor", "--root", t.TempDir()) })
	require.Equal(t, 1, exit)
	require.Contains(t, stdout, "a seccomp filter is the likely cause")
}
