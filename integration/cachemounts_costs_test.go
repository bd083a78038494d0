package integration

// These tests check what a cache mount may cost: waits, refused uploads, and lost files.

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestPacksGetSmallerForAProxyThatRefusesThem(t *testing.T) {
	s := newScene(t)
	var refused atomic.Int32
	front := s.faultyFront(onlyWhile(func(r *http.Request) bool {
		return r.ContentLength > 5_000_000 && refused.Add(1) > 0
	}, answerWith(http.StatusRequestEntityTooLarge)))
	build := func(prefix string) harness.Build {
		fill := "for i in $(seq 40); do head -c 200000 /dev/urandom > " + prefix + "$i; done"
		dockerfile := s.onBase(mountStep("", fill), mountStep(",id=tiny", "echo x > "+prefix))
		return s.buildAndStop(s.ours(), dockerfile, harness.CacheFlags(front+"/cache", withMounts)...)
	}
	first := build("a")
	require.Contains(t, first.Progress, `cache mount "/c" is packed again in parts of`)
	require.Equal(t, []string{"/c", "tiny"}, s.storedIDs("cache"))
	require.NotZero(t, refused.Swap(0))
	requireFinds(t, build("b"), first)
	require.Zero(t, refused.Load(), "the mount remembers the size that fits")
	require.Equal(t, 80, s.storedMounts("cache")[0].Files)
}

func TestDamageCostsOnlyItsFilesOnce(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]harness.DaemonOptions{"lazy": {}, "extracted": lazinessOff} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.inFreshMount("for i in $(seq 10 29); do head -c 200000 /dev/urandom > $i; done")
			pack := s.storedMounts("cache")[0].Blobs[1]
			s.flipByte(pack, 1_100_000)
			s.flipByte(pack, 3_100_000)
			step := runWithMount + "cat /c/* > /dev/null; echo saw $(ls /c | wc -l)"
			build, _ := s.fresh(options, s.onBase(step+"\n"), s.cacheFlags(withMounts)...)
			require.Equal(t, "18", lastLineAfter(t, "saw", build))
			require.Contains(t, build.Progress, `cache mount "/c" loses 2 files to damage`)
			require.LessOrEqual(t, strings.Count(build.Progress, "the step runs again"), 1)

			build, _ = s.fresh(options, s.onBase(step+"; true\n"), s.cacheFlags(withMounts)...)
			require.Equal(t, []string{"18"}, linesAfter("saw", build))
			require.NotRegexp(t, "damage|runs again", build.Progress)
		})
	}
}

func TestAMountThatLosesItsOnlyFileToTheCapSaysSo(t *testing.T) {
	s := newScene(t)
	dockerfile := s.onBase("RUN --mount=type=cache,target=/root/.npm head -c 5000000 /dev/urandom > /root/.npm/file\n")
	build := s.buildAndStop(s.ours(), dockerfile, s.cacheFlags(withMounts+",cache-mounts-max-size=4MiB")...)
	require.Contains(t, build.Progress, `cache mount "/root/.npm" is exported without 1 file: "cache-mounts-max-size leaves out`)
}

// The long step ends only after the short build has, so a wait would never end.
func TestAnExportDoesNotWaitForAnotherBuildsStep(t *testing.T) {
	t.Parallel()
	for _, way := range []string{"empty", "lazy"} {
		for _, sharing := range []string{"shared", "locked"} {
			t.Run(way+" "+sharing, func(t *testing.T) {
				s, run := newScene(t), "RUN --mount=type=cache,target=/c,sharing="+sharing+" cd /c; "
				want := "short"
				if way == "lazy" {
					s.inFreshMount("echo old > old")
					want = "old short"
				}
				daemon := s.ours()
				isRunning, mayEnd, ended := make(chan struct{}), make(chan struct{}), make(chan error)
				hold := midStep(t, func() {
					close(isRunning)
					<-mayEnd
				})
				startLong := midStep(t, func() {
					go func() {
						_, err := daemon.Build(s.onBase(run+"exec 3> half; echo half >&3; "+hold+"\n"), s.importFlags()...)
						ended <- err
					}()
					<-isRunning
				})
				short, err := daemon.Build(s.onBase(run+"echo short > short\n", "RUN "+startLong+"\n"), s.cacheFlags(withMounts)...)
				close(mayEnd)
				require.NoError(t, err)
				require.NoError(t, <-ended)
				if way == "empty" && sharing == "locked" { // a directory has no snapshot
					want = ""
					require.Contains(t, short.Progress, "another build's step has locked it and is changing it")
				} else if sharing == "shared" {
					require.Contains(t, short.Progress, "exported without 1 file that another build's step is writing")
				}
				s.requireSaw("in:"+want, harness.DaemonOptions{}, s.onBase(run+`echo saw in:$(ls)`+"\n"), s.importFlags())
			})
		}
	}
}

// whileFetching returns a reference to the scene's cache. Once armed, the first request for the blob calls do and waits for it.
func (s *scene) whileFetching(blob fmt.Stringer, do func()) (ref string, arm func()) {
	var isArmed atomic.Bool
	front := s.front(func(r *http.Request) {
		if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, blob.String()) && isArmed.Swap(false) {
			do()
		}
	})
	return front + "/cache", func() { isArmed.Store(true) }
}

func TestAStepDoesNotWaitForAnotherBuildsExport(t *testing.T) {
	s := newScene(t)
	s.inFreshMount(fillMount)
	daemon := s.ours()
	var other harness.Build
	var otherErr error
	// The daemon has the mount before it imports, so only the export reads the stored pack.
	must(daemon.Build(s.onBase(runWithMount + "echo first > /c/file\n")))(t)
	ref, arm := s.whileFetching(s.storedMounts("cache")[0].Blobs[1], func() {
		other, otherErr = daemon.Build(s.onBase(runWithMount + "echo saw $(cat /c/file)\n"))
	})
	arm()
	must(daemon.Build(s.onBase(runWithMount+"echo second > /c/file\n"), harness.CacheFlags(ref, withMounts)...))(t)
	require.NoError(t, otherErr)
	require.Equal(t, []string{"second"}, linesAfter("saw", other))
	s.requireSaw("second", harness.DaemonOptions{}, s.onBase(runWithMount+"cd /c; echo saw $(cat file)\n"), s.importFlags())
}

func TestABuildInterruptsTheExtractionOfAMount(t *testing.T) {
	s := newScene(t)
	s.inFreshMount("seq 30000 | xargs touch")
	daemon := start(t, impatient(harness.DaemonOptions{Dir: tempDir(t)}))
	must(daemon.Build(s.onBase(runWithMount+"true\n"), s.importFlags()...))(t)
	require.Eventually(t, func() bool {
		return len(must(filepath.Glob(daemon.StateDir+"/*/runc-*/snapshots/snapshots/*/fs.complete*/100"))(t)) > 0
	}, time.Minute, 5*time.Millisecond)
	build := must(daemon.Build(s.onBase(runWithMount+"touch /c/new; echo saw $(ls /c | wc -l)\n"), s.importFlags()...))(t)
	require.Equal(t, []string{"30001"}, linesAfter("saw", build))
	require.NoError(t, daemon.AwaitLog(`cache mount \"/c\" is a native directory`, 1, time.Minute))
	require.Equal(t, []string{"30001"}, linesAfter("saw", must(daemon.Build(s.onBase(runWithMount+"echo saw $(ls /c | wc -l)\n")))(t)))
}

func TestTheToolsLookInsideAMount(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.onBase(
		mountStep("", fillMount+` && echo token > "$(printf 'esc\033ape')"`), mountStep(",id=owned,uid=12", "echo mine > file"),
		mountStep(",id=owned,uid=13", "echo yours > file"),
	), s.cacheFlags(withMounts)...)
	ref := s.ref("cache")
	s.link.TakeTraffic()
	require.Regexp(t, `(?m)^file +0644 +12:34 +2 .* dir/sub/a$`, printed(t, "ls", "-R", "--mount", "/c", ref))
	require.NotContains(t, printed(t, "ls", "--mount", "/c", ref), "esc\x1bape")
	require.Equal(t, "token\n", printed(t, "cat", "--mount", "/c", ref, "esc\x1bape"))
	require.Equal(t, "yours\n", printed(t, "cat", "--mount", "owned#2", ref, "/file"))
	require.Regexp(t, `(?m)^9MB +9MB +- +- +/big`, printed(t, "du", "--mount", "/c", ref))
	require.Less(t, s.link.TakeTraffic().BytesDown, int64(200_000))
	require.Len(t, printed(t, "cat", "--mount", "/c", ref, "big"), 9_000_000)
	requireRefusal(t, 1, `use "owned#1" for "owned" (uid 12`, "ls", "--mount", "owned", ref)
	requireRefusal(t, 1, `there is no cache mount "other"`, "du", "--mount", "other", ref)
	requireRefusal(t, 1, `"soft" is not a regular file`, "cat", "--mount", "/c", ref, "soft")
	requireRefusal(t, 2, "--mount excludes", "ls", "--mount", "/c", "--layer", "1", ref)
	s.flipByte(s.storedMounts("cache")[0].Blobs[1], 8_000_000)
	requireRefusal(t, 1, "corrupt", "cat", "--mount", "/c", ref, "big")
}

// Without a process sandbox, a step's background process outlives it, as Gradle's daemon does.
func TestAFileThatALeftoverProcessHoldsOpenIsKept(t *testing.T) {
	s := newScene(t)
	s.inFreshMount("echo old > old")
	options := harness.DaemonOptions{Flags: []string{"--oci-worker-no-process-sandbox"}}
	const leave = "exec 3> /c/held; echo held >&3; sleep 5 > /dev/null 2>&1 &\n"
	build, _ := s.fresh(options, s.onBase(runWithMount+leave), s.cacheFlags(withMounts)...)
	require.Contains(t, build.Progress, "mounted lazily")
	s.requireSaw("held old", harness.DaemonOptions{}, s.onBase(runWithMount+"echo saw $(cat /c/*)\n"), s.importFlags())
}
