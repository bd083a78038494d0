package integration

import (
	"flag"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var kills = flag.Int("kills", 5, "seeded moments at which the daemon is killed")

// supervised is a Wrapper that restarts the daemon whenever it exits.
// The mount namespace stays the same, so the old daemon's mounts remain.
var supervised = []string{"sh", "-c", `trap 'kill $pid; wait; exit' TERM; while :; do "$@" & pid=$!; wait $pid; done`, "sh"}

// killer kills a supervised daemon when a chosen request reaches the registry.
type killer struct {
	*scene
	daemon   *harness.Daemon
	registry string
	isDown   atomic.Bool
	trap     atomic.Pointer[trap]
}

type trap struct {
	counts    func(*http.Request) bool
	remaining atomic.Int32
	sprung    chan struct{}
}

func (k *killer) watch(w http.ResponseWriter, r *http.Request, registry http.Handler) {
	if k.isDown.Load() {
		reset(w, r, registry)
		return
	}
	if t := k.trap.Load(); t != nil && t.counts(r) && t.remaining.Add(-1) == 0 {
		close(t.sprung)
	}
	registry.ServeHTTP(w, r)
}

// killDuring runs work, and kills the daemon delay after moment is closed.
// It reports whether the kill interrupted work.
func (k *killer) killDuring(work func() error, moment <-chan struct{}, delay time.Duration) (interrupted bool) {
	_, pid := fuseServer(k.T, k.daemon)
	starts := strings.Count(k.daemon.Log(), "running server")
	ended := make(chan error, 1)
	go func() { ended <- work() }()
	select {
	case <-moment:
		time.Sleep(delay)
	case err := <-ended:
		ended <- err
	}
	k.isDown.Store(delay%2 == 0)
	require.NoError(k, syscall.Kill(pid, syscall.SIGKILL))
	require.NoError(k, k.daemon.AwaitLog("running server", starts+1, time.Minute))
	require.Zero(k, lazyMounts(k.T, k.daemon), "dead mounts are cleared at the start")
	k.isDown.Store(false)
	return <-ended != nil
}

func (k *killer) atRequest(n int, counts func(*http.Request) bool) <-chan struct{} {
	t := &trap{counts: counts, sprung: make(chan struct{})}
	t.remaining.Store(int32(n))
	k.trap.Store(t)
	return t.sprung
}

func (k *killer) interrupt(phase string, random *rand.Rand, round int) bool {
	upTo := func(d time.Duration) time.Duration { return time.Duration(random.Int64N(int64(d))) }
	build := func() error {
		_, err := k.daemon.Build(k.dockerfile(roundStep(round)), k.flags(round)...)
		return err
	}
	now := make(chan struct{})
	close(now)
	big := k.bigLayer().Digest
	switch phase {
	case "import":
		return k.killDuring(build, k.atRequest(1+random.IntN(7), always), upTo(100*time.Millisecond))
	case "read":
		return k.killDuring(build, k.atRequest(2+random.IntN(12), func(r *http.Request) bool { return strings.Contains(r.URL.Path, big.Encoded()) }), upTo(30*time.Millisecond))
	case "export":
		return k.killDuring(build, k.atRequest(1+random.IntN(15), func(r *http.Request) bool { return strings.HasPrefix(r.URL.Path, "/v2/round") }), upTo(10*time.Millisecond))
	case "prune":
		require.NoError(k, build())
		return k.killDuring(k.daemon.Buildctl("prune", "--all").Run, now, 20*time.Millisecond+upTo(100*time.Millisecond))
	default: // kill the idle daemon while it extracts its layers
		require.NoError(k, build())
		const done = "every layer is a native directory"
		before := strings.Count(k.daemon.Log(), done)
		k.killDuring(func() error { time.Sleep(10*time.Second + upTo(1500*time.Millisecond)); return nil }, nil, upTo(time.Second))
		return strings.Count(k.daemon.Log(), done) == before
	}
}

// roundStep returns a step with a background process that would keep running long after the daemon is killed.
func roundStep(round int) string {
	return readAll(fmt.Sprintf("(sleep 600 &); head -c 1000000 /app/big > /round-%d;", round))
}

func (k *killer) flags(round int) []string {
	return append(harness.ImportFlags(k.registry+"/cache"), harness.ExportFlags(fmt.Sprint(k.registry, "/round", round), chunked)...)
}

func TestKilledAtAnyMoment(t *testing.T) {
	s := newScene(t)
	root, k := s.fillAndDescribe(), &killer{scene: s}
	k.registry = s.faultyFront(k.watch)
	k.daemon = start(t, harness.DaemonOptions{Wrapper: supervised, Config: "[history]\nmaxAge = \"1ns\"\nmaxEntries = 1"})
	k.daemon.Patience = 3 * time.Minute
	phases, interrupted := []string{"import", "read", "export", "prune", "completion"}, map[string]int{}
	local := "FROM " + s.ref("base") + "\n" + newStamp
	for round := range *kills {
		phase := phases[round%len(phases)]
		stamp := stampOf(t, must(k.daemon.Build(local+changedStep(0)))(t))
		if k.interrupt(phase, rand.New(rand.NewPCG(uint64(round), 0)), round) {
			interrupted[phase]++
		}
		k.trap.Store(nil)

		// The same build may be a cache hit by now, so add a step that checks the build's files.
		build := s.build(k.daemon, roundStep(round)+"\n"+readAll(fmt.Sprintf("head -c 1000000 /app/big | cmp - /round-%d || exit 1;", round)), k.flags(round)...)
		require.Equal(t, strings.Count(build.Progress, root), len(rootLine.FindAllString(build.Progress, -1)), "round %d, killed in %s:\n%s", round, phase, build.Progress)
		require.True(t, build.Printed(root), build.Progress)
		printed(t, "verify", fmt.Sprint(s.address, "/round", round))
		if again := stampOf(t, must(k.daemon.Build(local+changedStep(1)))(t)); phase != "prune" {
			require.Equal(t, stamp, again, "round %d: a snapshot was lost in %s", round, phase)
		}
		pruneAll(t, k.daemon)
		requireNothingLeft(t, k.daemon)
	}
	t.Logf("%d kills; those that came before the work had ended: %v", *kills, interrupted)
	require.NotEmpty(t, interrupted)
}

// requireNothingLeft checks that a pruned daemon has no leftover mounts, chunks, processes or large files.
func requireNothingLeft(t *testing.T, daemon *harness.Daemon) {
	t.Helper()
	child, pid := fuseServer(t, daemon)
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		require.Empty(t, mountsUnder(t, pid, daemon.StateDir))
		require.Empty(t, packsOf(daemon))
		require.Empty(t, strays(daemon, pid))
		for _, file := range openFiles(child) {
			require.NotContains(t, file, "/dev/fuse")
			require.NotContains(t, file, "(deleted)")
		}
		_ = filepath.WalkDir(daemon.StateDir, func(path string, entry fs.DirEntry, _ error) error {
			if info, err := entry.Info(); err == nil && filepath.Ext(path) != ".db" {
				// BuildKit keeps build records, so allow files that are smaller than a layer.
				require.Less(t, info.Size(), int64(1_000_000), path)
			}
			return nil
		})
	}, 30*time.Second, 100*time.Millisecond)
}

// mountsUnder lists the mount points under dir, and overlays elsewhere that use directories under dir.
func mountsUnder(t require.TestingT, pid int, dir string) (points []string) {
	table, err := os.Open(fmt.Sprintf("/proc/%d/mountinfo", pid))
	require.NoError(t, err)
	defer table.Close()
	mounts, err := mountinfo.GetMountsFromReader(table, func(m *mountinfo.Info) (skip, stop bool) {
		return !strings.Contains(m.Mountpoint+m.VFSOptions, dir), false
	})
	require.NoError(t, err)
	for _, mount := range mounts {
		points = append(points, mount.Mountpoint)
	}
	return points
}

// strays lists the processes that share the user namespace of the process member, but are no longer
// among the daemon's descendants.
func strays(daemon *harness.Daemon, member int) (lines []string) {
	namespace, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/user", member))
	links, _ := filepath.Glob("/proc/[0-9]*/ns/user")
	family := daemon.Family()
	for _, link := range links {
		var pid int
		_, _ = fmt.Sscanf(link, "/proc/%d", &pid)
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		if theirs, _ := os.Readlink(link); theirs == namespace && family[pid] == nil && len(line) > 0 {
			lines = append(lines, string(line))
		}
	}
	return lines
}

func openFiles(pid int) (targets []string) {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil {
			targets = append(targets, target)
		}
	}
	return targets
}

// A kill rarely falls between the creation of a lease and of its record, so simulate one by deleting the records.
func TestWhatNoRecordNamesIsCollected(t *testing.T) {
	s := newScene(t)
	options := harness.DaemonOptions{Dir: tempDir(t)}
	daemon := start(t, options)
	s.buildAndStop(daemon, s.dockerfile(""))
	require.NoError(t, os.Remove(filepath.Join(daemon.StateDir, "lazylayer-v1/runc-stargz/metadata_v2.db")))
	daemon = start(t, options)
	pruneAll(t, daemon)
	requireNothingLeft(t, daemon)
}

// An idle daemon's download belongs to no build's lease, so containerd would keep the partial blob for a day.
func TestADownloadThatAKillCutShortIsDropped(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	big := s.bigLayer()
	front := s.faultyFront(onRanges(new(atomic.Int32), func(r *http.Request) bool {
		first, last, ok := rangeOf(r, big.Digest)
		return ok && first == 0 && last == big.Size-1
	}, stall))
	daemon := start(t, impatient(harness.DaemonOptions{Wrapper: supervised}))
	s.build(daemon, printStamp, harness.ImportFlags(front+"/cache")...)
	require.Eventually(t, func() bool {
		parts, _ := filepath.Glob(filepath.Join(daemon.StateDir, "lazylayer-v1/runc-stargz/content/ingest/*/data"))
		return slices.ContainsFunc(parts, func(part string) bool {
			info, err := os.Stat(part)
			return err == nil && info.Size() > 2<<20
		})
	}, 2*time.Minute, 50*time.Millisecond)
	_, pid := fuseServer(t, daemon)
	require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	require.NoError(t, daemon.AwaitLog("running server", 2, time.Minute))
	pruneAll(t, daemon)
	requireNothingLeft(t, daemon)
}

func TestTerminationLeavesNothingBehindAndLosesNothing(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	options := harness.DaemonOptions{Dir: tempDir(t), Wrapper: []string{"sh", "-c", `"$@"; echo "ended with $?"; exec sleep 600`, "sh"}}
	daemon := start(t, options)
	local := "FROM " + s.ref("base") + "\n" + newStamp
	stamp := stampOf(t, must(daemon.Build(local+changedStep(0)))(t))
	s.build(daemon, printStamp, s.importFlags()...)
	_, pid := fuseServer(t, daemon)
	require.NoError(t, syscall.Kill(pid, syscall.SIGTERM))
	require.NoError(t, daemon.AwaitLog("ended with 0", 1, time.Minute))
	for pid, line := range daemon.Family() {
		require.Empty(t, mountsUnder(t, pid, daemon.StateDir))
		if line[0] == "sleep" || line[0] == "sh" {
			require.Empty(t, strays(daemon, pid))
		}
	}
	require.NoError(t, daemon.Stop())
	options.Wrapper = nil
	require.Equal(t, stamp, stampOf(t, must(start(t, options).Build(local+changedStep(1)))(t)))
}

func TestASecondBuildWithoutTheCacheIsNeverAnError(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	options := harness.DaemonOptions{Dir: tempDir(t)}
	daemon := start(t, options)
	for round := range 2 {
		s.build(daemon, printStamp, s.importFlags()...)
		if round == 1 {
			require.NoError(t, daemon.Stop())
			daemon = start(t, options)
		}
		require.True(t, s.build(daemon, fmt.Sprint("RUN wc -c < /app/big # ", round), harness.ExportFlags(s.ref("again"), chunked)...).Printed("24000000"))
		pruneAll(t, daemon)
	}
}

// The FUSE server dies while the file is hashed for the copy's cache key.
// Either the restarted server takes over, or the build fails.
func TestCopyIsWholeOrFailsIfTheFUSEServerDiesUnderIt(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	daemon, big := s.ours(), s.bigLayer()
	child, _ := fuseServer(t, daemon)
	var killed atomic.Bool
	flags := harness.ImportFlags(s.front(func(r *http.Request) {
		if first, _, ok := rangeOf(r, big.Digest); ok && first > 1<<20 && first < big.Size/2 && !killed.Swap(true) {
			_ = syscall.Kill(child, syscall.SIGKILL)
		}
	}) + "/cache")
	copying := s.dockerfile("FROM " + s.ref("base") + "\nCOPY --from=cached /app/big /\nRUN wc -c < /big")
	if build, err := daemon.Build(copying, flags...); err == nil {
		require.True(t, build.Printed("24000000"), build.Progress)
	} else {
		requireFailure(t, build, err, "FUSE server ended")
	}
	require.True(t, killed.Load())
	// Change the step, because it would be a cache hit if the first build passed.
	require.True(t, must(daemon.Build(copying+" # again", flags...))(t).Printed("24000000"))
}

// overlayfs ignores some errors from a dead FUSE server, so even an output that saw no error must fail.
func TestAnOutputFailsIfTheFUSEServerDiesDuringItsBuild(t *testing.T) {
	s := newScene(t)
	daemon := s.ours()
	must(daemon.Build(s.lazyBase() + "RUN true"))(t)
	child, _ := fuseServer(t, daemon)
	kill := sync.OnceFunc(func() {
		_ = syscall.Kill(child, syscall.SIGKILL)
		_ = daemon.AwaitLog("it is started again", 1, time.Minute)
	})
	adding := "FROM scratch\nADD http://" + s.front(func(*http.Request) { kill() }) + "/v2/ /file"
	build, err := daemon.Build(adding, "--output", "type=local,dest="+t.TempDir())
	requireFailure(t, build, err, "FUSE server ended")
	files, _ := filesOf(t, daemon, adding)
	require.Contains(t, files, "file")
}
