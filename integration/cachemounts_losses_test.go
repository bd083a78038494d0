package integration

// These tests check that neither a running build nor a cache loses what a cache mount holds.

import (
	"context"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/client/llb"
	gateway "github.com/moby/buildkit/frontend/gateway/client"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const runWithMount = "RUN --mount=type=cache,target=/c "

func TestAnotherBuildDoesNotEmptyAMountThatItCannotReach(t *testing.T) {
	s := newScene(t)
	cache, daemon := backends["local"].start(s), s.ours()
	s.buildAndStop(s.ours(), s.onBase(runWithMount+"echo old > /c/file\n"), cache.flags(withMounts)...)
	var otherErr error
	other := midStep(t, sync.OnceFunc(func() { _, otherErr = daemon.Build(s.onBase(runWithMount + "true\n")) }))
	// A step that ran twice would write another number.
	write := runWithMount + "echo $RANDOM$RANDOM | tee /written > /c/file\n"
	build := must(daemon.Build(s.onBase(write, "RUN "+other+"\n", runWithMount+"cmp /written /c/file\n"), cache.importFlags()...))(t)
	require.NoError(t, otherErr)
	require.NotContains(t, build.Progress, "runs again")
}

// damageBigFile stores a mount with a large file, and returns a function that corrupts that file.
// Nothing prefetches the file, so a build notices the damage only when a step reads it.
func (s *scene) damageBigFile() (damage func()) {
	s.buildAndStop(s.ours(), s.onBase(runWithMount+"seq 3000000 > /c/big && echo dependency > /c/dependency\n"), s.cacheFlags(withMounts)...)
	pack := s.registry.BlobPath(s.storedMounts("cache")[0].Blobs[1])
	return func() { flipByteOf(s.T, pack, must(os.Stat(pack))(s.T).Size()/2) }
}

// prepareMount writes one file, and relies on another that the stored mount has.
const prepareMount = runWithMount + "echo app > /c/app; [ -e /c/dependency ] || echo dependency > /c/dependency\n"

const readThenUse = runWithMount + "md5sum /c/big; echo saw $(cat /c/app /c/dependency)\n"

func lastLineAfter(t *testing.T, word string, build harness.Build) string {
	lines := linesAfter(word, build)
	require.NotEmpty(t, lines, build.Progress)
	return lines[len(lines)-1] // an attempt may print before it is stopped
}

func TestAFailedReadDoesNotCostWhatEarlierStepsWrote(t *testing.T) {
	s := newScene(t)
	s.damageBigFile()()
	bound := checkout(t, anHourAgo, map[string]string{"name": "bound"})
	for name, steps := range map[string]string{
		"one step": prepareMount,
		"a chain of steps with other mounts": "RUN --mount=type=cache,target=/other,uid=12 echo dependency > /other/dependency\n" +
			"RUN --mount=type=cache,target=/other,uid=12 --mount=target=/in --mount=type=tmpfs,target=/t " + runWithMount[4:] +
			"grep -q bound /in/name && cp /other/dependency /c && echo a > /c/app && echo once >> /log\n" +
			runWithMount + "sed -i s/a/app/ /c/app && test $(wc -l < /log) = 1\n",
	} {
		s.run(name, func(s *scene) {
			build := s.buildAndStop(s.ours(), s.onBase(steps, readThenUse), append(s.importFlags(), bound...)...)
			require.Equal(s, "app dependency", lastLineAfter(s.T, "saw", build))
			require.Contains(s, build.Progress, `an earlier step runs again, to fill cache mount "/c"`)
		})
	}
}

func TestAFailedReadLeavesNoWrongOutputInAnotherMount(t *testing.T) {
	s := newScene(t)
	s.damageBigFile()()
	step := runWithMount + "--mount=type=cache,target=/t [ -e /c/big ] || seq 3000000 > /c/big; [ -e /t/copy ] || cat /c/big > /t/copy; echo saw $(tail -1 /t/copy)\n"
	require.Equal(t, "3000000", lastLineAfter(t, "saw", s.buildAndStop(s.ours(), s.onBase(step), s.importFlags()...)))
}

func TestABuildThatHasLostItsWritesPassesOnARetry(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(s *scene, daemon *harness.Daemon) (steps string){
		"the earlier step fails the second time": func(s *scene, _ *harness.Daemon) string {
			s.damageBigFile()()
			var calls atomic.Int32
			front := s.faultyFront(onlyWhile(func(*http.Request) bool { return calls.Add(1) == 2 }, answerWith(http.StatusBadGateway)))
			return strings.Replace(prepareMount, "echo app", "wget -q -O /dev/null http://"+front+"/v2/ || exit 1; echo app", 1) + "RUN touch /between\n" + readThenUse
		},
		"the FUSE server dies": func(s *scene, daemon *harness.Daemon) string {
			s.damageBigFile()
			kill := midStep(s.T, sync.OnceFunc(func() {
				server, _ := fuseServer(s.T, daemon)
				_ = syscall.Kill(server, syscall.SIGKILL)
			}))
			return prepareMount + strings.Replace(readThenUse, "md5sum", kill+"; sleep 1; md5sum", 1)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			daemon := s.ours()
			dockerfile := s.onBase(fail(s, daemon))
			build, err := daemon.Build(dockerfile, s.importFlags()...)
			requireFailure(t, build, err, retryText)
			require.Equal(t, []string{"app dependency"}, linesAfter("saw", must(daemon.Build(dockerfile, s.importFlags()...))(t)))
		})
	}
}

func TestAStepThatIsCancelledLeavesAKeptMountAlone(t *testing.T) {
	s := newScene(t)
	var isSlow atomic.Bool
	probed, cancelled := make(chan struct{}, 100), make(chan struct{})
	front := s.front(func(r *http.Request) {
		if isSlow.Load() && strings.Contains(r.URL.Path, "/cache/blobs/") {
			probed <- struct{}{}
			<-cancelled
		}
	})
	s.inFreshMount(fillMount)
	daemon := start(t, harness.DaemonOptions{Env: []string{"LAZYLAYER_TEST_DELAY=1h"}})
	must(daemon.Build(s.onBase(runWithMount+"echo kept > /c/new\n"), harness.ImportFlags(front+"/cache")...))(t)

	isSlow.Store(true)
	// A frontend can cancel one step and go on, as bake does when it no longer needs a target.
	builder := must(client.New(t.Context(), daemon.Address))(t)
	defer builder.Close()
	must(builder.Build(t.Context(), client.SolveOpt{}, "", func(ctx context.Context, frontend gateway.Client) (*gateway.Result, error) {
		run := func(ctx context.Context, command string) (*gateway.Result, error) {
			mount := llb.AddMount("/c", llb.Scratch(), llb.AsPersistentCacheDir("//c", llb.CacheMountShared))
			step := llb.Image(s.ref("base")).Run(llb.Shlex(command), mount).Root()
			return frontend.Solve(ctx, gateway.SolveRequest{Definition: must(step.Marshal(ctx))(t).ToPB(), Evaluate: true})
		}
		first, cancel := context.WithCancel(ctx)
		go func() {
			<-probed
			cancel()
			time.Sleep(time.Second) // the daemon must hear of it before the registry answers
			close(cancelled)
		}()
		_, err := run(first, "true")
		require.Error(t, err)
		<-cancelled
		return run(ctx, "grep kept /c/new")
	}, nil))(t)
}

// mapAndWrite reads a file through a shared map before it writes. tmpfs then sees no fault for the write.
const mapAndWrite = `#include <fcntl.h>
#include <sys/mman.h>
int main(int count, char **arguments) {
	volatile char *map = mmap(0, 1, PROT_READ | PROT_WRITE, MAP_SHARED, open(arguments[1], O_RDWR), 0);
	map[0] = map[0] + 1;
}`

func TestAChangeThroughASharedMapIsExported(t *testing.T) {
	s := newScene(t)
	program := t.TempDir() + "/increment"
	compile := exec.Command("gcc", "-static", "-x", "c", "-o", program, "-")
	compile.Stdin = strings.NewReader(mapAndWrite)
	must(harness.Output(compile))(t)
	from := s.pushToolchain(hostFiles{"/bin/increment": program}.layer(t), "PATH=/bin")
	for name, wrapper := range map[string][]string{"disk": nil, "tmpfs": stateOnTmpfs} {
		s.run(name, func(s *scene) {
			flags, daemon := harness.CacheFlags(s.ref(name), withMounts), start(s.T, harness.DaemonOptions{Wrapper: wrapper})
			must(daemon.Build(from+runWithMount+"echo 1 > /c/file\n", flags...))(s.T)
			s.buildAndStop(daemon, from+runWithMount+"increment /c/file\n", flags...)
			s.requireSaw("2", harness.DaemonOptions{}, from+runWithMount+"echo saw $(cat /c/file)\n", flags)
		})
	}
}

var impatientReads = harness.DaemonOptions{Env: []string{"LAZYLAYER_TEST_PATIENCE=1s"}}

// withoutBlob returns a reference to the scene's cache, through a registry that cannot serve one blob.
func (s *scene) withoutBlob(blob digest.Digest) (ref string) {
	isBlob := func(r *http.Request) bool {
		return r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, blob.String())
	}
	return s.faultyFront(onlyWhile(isBlob, answerWith(http.StatusServiceUnavailable))) + "/cache"
}

func TestAFallbackThatIsOutOfReachDoesNotReplaceABranchsMounts(t *testing.T) {
	s := newScene(t)
	s.inFreshMount("touch main")
	branch := harness.CacheFlags(s.ref("branch"), withMounts)
	s.buildAndStop(s.ours(), s.onBase(mountStep("", "touch branch")), branch...)
	fallback := harness.ImportFlags(s.withoutBlob(s.tableOfMounts()))
	build := s.buildAndStop(start(t, impatientReads), s.onBase(mountStep("", "touch more")), append(branch, fallback...)...)
	requireFinds(t, s.buildAndStop(s.ours(), s.onBase(mountStep("", "true")), branch...), build)
}

func TestARunnerThatCannotRestoreASoundMountDoesNotReplaceIt(t *testing.T) {
	t.Parallel()
	for name, runner := range map[string]func(s *scene, stored storedMount) (harness.DaemonOptions, []string){
		"no room": func(s *scene, _ storedMount) (harness.DaemonOptions, []string) {
			small := after(`mkdir "$HOME/state"; mount -t tmpfs -o size=60m none "$HOME/state"`)
			return harness.DaemonOptions{Wrapper: small, Env: lazinessOff.Env}, s.cacheFlags(withMounts)
		},
		"no pack": func(s *scene, stored storedMount) (harness.DaemonOptions, []string) {
			return impatientReads, harness.CacheFlags(s.withoutBlob(stored.Blobs[1]), withMounts)
		},
		"no table": func(s *scene, _ storedMount) (harness.DaemonOptions, []string) {
			return impatientReads, harness.CacheFlags(s.withoutBlob(s.tableOfMounts()), withMounts)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			first := s.inFreshMount("head -c 80000000 /dev/zero | tr '\\0' x > big")
			options, flags := runner(s, s.storedMounts("cache")[0])
			daemon := start(t, options)
			for range 2 {
				build := must(daemon.Build(s.onBase(mountStep("", "echo 1 > small")), flags...))(t)
				require.NotContains(t, strings.Join(linesAfter("found", build), "\n"), "big")
			}
			requireFinds(t, s.inFreshMount("true"), first)
		})
	}
}
