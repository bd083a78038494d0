package integration

import (
	"crypto/md5"
	"flag"
	"fmt"
	"maps"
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

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var loadTime = flag.Duration("load", 15*time.Second, "how long eight builds run at once")

const (
	loadImages    = 4
	filesPerImage = 30
)

// load is a set of images that share their lower layers, and a daemon that builds on them while faults are injected.
type load struct {
	*scene
	daemon   *harness.Daemon
	registry string
	shared   [][]byte
	own      [loadImages][][]byte

	serverKills               atomic.Int32 // incremented at the start and the end of each kill
	builds, failures, faulted atomic.Int32
}

func (l *load) push() {
	files := func(dir string, seed uint64) (contents [][]byte, layer []byte) {
		var entries []harness.TarEntry
		for i := range uint64(filesPerImage) {
			contents = append(contents, harness.Content(seed+i, int(1+i*i*1500)))
			entries = append(entries, harness.File(fmt.Sprint(dir, "/", i), 0o644, contents[i]))
		}
		return contents, harness.Tar(entries...)
	}
	var shared, own []byte
	l.shared, shared = files("shared", 0)
	for i := range l.own {
		l.own[i], own = files("own", uint64(100*(i+1)))
		l.pushLazy(fmt.Sprint("load", i), shared, own)
	}
}

// build runs a build that copies one file and reads several. The step ignores its own read errors.
func (l *load) build(random *rand.Rand) error {
	image, copied := random.IntN(loadImages), random.IntN(filesPerImage)
	sum, paths := md5.New(), "/copied"
	sum.Write(l.own[image][copied])
	for range 4 {
		i := random.IntN(filesPerImage)
		sum.Write(slices.Concat(l.shared[i], l.own[image][i]))
		paths += fmt.Sprintf(" /shared/%d /own/%[1]d", i)
	}
	from := fmt.Sprint(l.registry, "/load", image)
	killsBefore := l.serverKills.Load()
	build, err := l.daemon.Build(fmt.Sprintf("FROM %s\nCOPY --from=%[1]s /own/%d /copied\nRUN cat %s | md5sum; true %d", from, copied, paths, random.Uint64()))
	l.builds.Add(1)
	// A build that starts after a kill can also fail, if it shares a step with a build that the kill hit.
	metAKill := killsBefore%2 == 1 || l.serverKills.Load() != killsBefore || killsBefore > 0 && strings.Contains(build.Progress, "FUSE server ended")
	switch {
	case err == nil && !build.Printed(fmt.Sprintf("%x  -", sum.Sum(nil))):
		return fmt.Errorf("a build succeeded with wrong bytes:\n%s", build.Progress)
	case err != nil && metAKill && strings.Contains(build.Progress, "\nerror: "):
		l.failures.Add(1)
		return nil
	}
	return err
}

// disturb prunes, damages the chunk cache or kills the FUSE server.
// It kills the server only early in the test, because a restart would hide a leak.
func (l *load) disturb(random *rand.Rand, isEarly bool) error {
	switch packs := packsOf(l.daemon); {
	case isEarly && random.IntN(3) == 0:
		for pid, line := range l.daemon.Family() {
			if slices.Contains(line, "serve-mounts") {
				l.serverKills.Add(1)
				deaths := strings.Count(l.daemon.Log(), "it is started again")
				_ = syscall.Kill(pid, syscall.SIGKILL)
				defer l.serverKills.Add(1)
				return l.daemon.AwaitLog("it is started again", deaths+1, time.Minute)
			}
		}
	case random.IntN(2) == 0 && len(packs) > 0:
		if pack, err := os.OpenFile(packs[random.IntN(len(packs))], os.O_WRONLY, 0); err == nil {
			_, _ = pack.WriteAt(make([]byte, 1000), random.Int64N(100_000))
			return pack.Close()
		}
	default:
		_, err := harness.Output(l.daemon.Buildctl("prune", "--all"))
		return err
	}
	return nil
}

// use is the memory and file descriptors that the daemon and its FUSE server hold.
type use struct{ mebibytes, descriptors int }

func (l *load) use() (u use) {
	for pid, line := range l.daemon.Family() {
		if filepath.Base(line[0]) == "lazylayerd" {
			status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
			_, rest, _ := strings.Cut(string(status), "RssAnon:")
			var kibibytes int
			_, _ = fmt.Sscan(rest, &kibibytes)
			u.mebibytes, u.descriptors = u.mebibytes+kibibytes>>10, u.descriptors+len(openFiles(pid))
		}
	}
	return u
}

func medianUse(samples []use) use {
	var memory, descriptors []int
	for _, sample := range samples {
		memory, descriptors = append(memory, sample.mebibytes), append(descriptors, sample.descriptors)
	}
	slices.Sort(memory)
	slices.Sort(descriptors)
	return use{memory[len(memory)/2], descriptors[len(descriptors)/2]}
}

func TestLoad(t *testing.T) { runLoad(t, harness.Lazylayerd) }

func TestLoadUnderTheRaceDetector(t *testing.T) { runLoad(t, harness.LazylayerdWithRace) }

func runLoad(t *testing.T, program harness.Program) {
	l := &load{scene: newScene(t)}
	l.push()
	faults := slices.Concat(slices.Collect(maps.Values(passingFaults)), slices.Collect(maps.Values(oddAnswers)))
	var requests atomic.Int32
	var lastFaulted sync.Map // holds the end offset of each range whose last request got a fault
	passing := onRanges(&l.faulted, func(r *http.Request) bool {
		_, last, _ := wanted(r)
		if _, again := lastFaulted.LoadAndDelete(last); again || requests.Add(1)%5 != 0 {
			return false
		}
		lastFaulted.Store(last, true)
		return true
	}, func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		faults[int(l.faulted.Load())%len(faults)](w, r, registry)
	})
	must(host.Path(program))(t) // compile before the clock starts, because compiling takes minutes
	opened := time.Now()
	// during selects the requests that arrive in the given part of every minute.
	during := func(from, to time.Duration) func(*http.Request) bool {
		return func(*http.Request) bool {
			return from <= time.Since(opened)%time.Minute && time.Since(opened)%time.Minute < to
		}
	}
	behind := l.faultyFront(passing)
	l.registry = l.faultyFrontOf(behind, firstOf(
		onRanges(&l.faulted, during(6*time.Second, 12*time.Second), slowDown),
		onRanges(&l.faulted, during(40*time.Second, 46*time.Second), answerWith(http.StatusTooManyRequests)),
		redirectToOwnHost(new(atomic.Int32)),
	))
	mirror := l.faultyFrontOf(behind, firstOf(
		onRanges(&l.faulted, func(r *http.Request) bool { return r.URL.Path[len(r.URL.Path)-1]%2 == 0 }, answerWith(http.StatusNotFound)),
		onRanges(&l.faulted, during(20*time.Second, 35*time.Second), hang),
		onRanges(&l.faulted, during(8*time.Second, 14*time.Second), slowDown),
	))
	options := withRealPatience(harness.DaemonOptions{
		Program: program, Flags: []string{"--chunk-cache-size=16m"}, Config: "[history]\nmaxAge = \"1s\"\nmaxEntries = 10\n" + mirrorConfig(l.registry, mirror),
	})
	l.daemon = start(t, options)
	l.daemon.Patience = 3 * time.Minute

	began := time.Now()
	group, failed := errgroup.WithContext(t.Context())
	repeat := func(seed uint64, pause time.Duration, work func(*rand.Rand) error) {
		group.Go(func() (err error) {
			for random := rand.New(rand.NewPCG(seed, 0)); err == nil && failed.Err() == nil && time.Since(began) < *loadTime; time.Sleep(pause) {
				err = work(random)
			}
			return err
		})
	}
	for seed := range uint64(8) {
		repeat(seed, 0, l.build)
	}
	repeat(8, 2*time.Second, func(random *rand.Rand) error { return l.disturb(random, time.Since(began) < *loadTime/4) })
	var samples []use
	repeat(9, *loadTime/100, func(*rand.Rand) error { samples = append(samples, l.use()); return nil })
	require.NoError(t, group.Wait())
	require.NoError(t, l.build(rand.New(rand.NewPCG(10, 0))))
	require.NotContains(t, l.daemon.Log(), "DATA RACE")
	require.Positive(t, l.faulted.Load())
	require.Greater(t, l.builds.Load(), l.failures.Load())
	pruneAll(t, l.daemon)
	requireNothingLeft(t, l.daemon)

	var quarters []use
	for i := range 4 {
		quarters = append(quarters, medianUse(samples[i*len(samples)/4:max((i+1)*len(samples)/4, i*len(samples)/4+1)]))
	}
	t.Logf("%d builds, of which %d failed with the FUSE server; %d faults; MiB and descriptors by quarter: %v, and at rest: %v",
		l.builds.Load(), l.failures.Load(), l.faulted.Load(), quarters, l.use())
	if *loadTime >= 5*time.Minute { // in a shorter run, the heap has not reached a steady size
		require.Less(t, quarters[3].descriptors, quarters[1].descriptors*115/100)
		if program == harness.Lazylayerd { // the race detector itself makes memory grow
			require.Less(t, quarters[3].mebibytes, quarters[1].mebibytes*115/100)
		}
	}
}

// This test covers what the load test does not: imports, exports and an idle daemon's background work.
func TestConcurrentPipelinesUnderTheRaceDetector(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	daemon := start(t, impatient(harness.DaemonOptions{Program: harness.LazylayerdWithRace}))
	for round := range 2 {
		var builds errgroup.Group
		for i := range 4 {
			name := fmt.Sprint("pipeline-", round, "-", i)
			dockerfile := s.dockerfile("RUN echo " + name + " > /name\n" + readAll(""))
			flags := slices.Concat(s.importFlags(), harness.ExportFlags(s.ref(name+"-cache"), chunked), pushTo(s.ref(name)))
			builds.Go(func() error {
				build, err := daemon.Build(dockerfile, flags...)
				if err == nil && !build.Printed(root) {
					err = fmt.Errorf("%s saw other files:\n%s", name, build.Progress)
				}
				return err
			})
		}
		require.NoError(t, builds.Wait())
		awaitNative(t, daemon, 1)
	}
	require.NoError(t, daemon.Stop())
	require.NotContains(t, daemon.Log(), "DATA RACE")
}
