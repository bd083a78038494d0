package integration

// These tests check that no byte is downloaded twice.

import (
	"net/http"
	"os/exec"
	"path"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// sentBytes counts the response bytes that a front has sent for each blob. It ignores probes, which ask for one byte.
type sentBytes struct {
	mu     sync.Mutex
	byBlob map[digest.Digest]int64
}

type countingResponse struct {
	http.ResponseWriter
	count func(int)
}

func (w countingResponse) Write(p []byte) (int, error) {
	w.count(len(p))
	return w.ResponseWriter.Write(p)
}

func (b *sentBytes) count(w http.ResponseWriter, r *http.Request, behind http.Handler) {
	if first, last, ok := wanted(r); r.Method == http.MethodGet && (!ok || first != last) {
		w = countingResponse{w, func(n int) {
			b.mu.Lock()
			defer b.mu.Unlock()
			if b.byBlob == nil {
				b.byBlob = map[digest.Digest]int64{}
			}
			b.byBlob[digest.Digest(path.Base(r.URL.Path))] += int64(n)
		}}
	}
	behind.ServeHTTP(w, r)
}

func (b *sentBytes) of(blob digest.Digest) int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.byBlob[blob]
}

// readHereAndThere reads a third of the large file, at scattered offsets.
const readHereAndThere = "for at in 14 2 20 8; do dd if=/app/big of=/dev/null bs=1000000 skip=$at count=2; done 2>/dev/null; cat /app/numbers > /dev/null"

// indexSize returns the size of the only part of a layer that is fetched twice: to open the layer, and with the rest.
func (s *scene) indexSize(layer ocispec.Descriptor) int64 { return s.indexOf(layer).Ref.TailSize }

func TestALayerThatEndsUpWholeIsFetchedOnce(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	layers := s.cacheLayers()
	for name, makeWhole := range map[string]func(s *scene, flags []string){
		"while idle": func(s *scene, flags []string) {
			daemon := start(s.T, harness.DaemonOptions{Env: []string{"LAZYLAYER_TEST_DELAY=1s"}})
			s.build(daemon, "RUN "+readHereAndThere, flags...)
			awaitNative(s.T, daemon, 1)
		},
		"under a long step": func(s *scene, flags []string) {
			daemon := start(s.T, harness.DaemonOptions{Env: []string{"LAZYLAYER_COMPLETE_AFTER=300ms"}})
			await := midStep(s.T, func() { assert.NoError(s, daemon.AwaitLog(" is local", len(layers), 2*time.Minute)) })
			s.build(daemon, "RUN "+readHereAndThere+"; cat /app/big > /dev/null; "+await, flags...)
		},
		"for a push and an export": func(s *scene, flags []string) {
			elsewhere := startRegistry(s.T, s.TempDir()).Address
			s.build(s.ours(), "RUN "+readHereAndThere, slices.Concat(flags, pushTo(elsewhere+"/app"), harness.ExportFlags(elsewhere+"/cache", chunked))...)
		},
	} {
		s.run(name, func(s *scene) {
			var sent sentBytes
			makeWhole(s, harness.ImportFlags(s.faultyFront(sent.count)+"/cache"))
			for _, layer := range layers {
				require.Equal(s, layer.Size+s.indexSize(layer), sent.of(layer.Digest))
			}
		})
	}
}

func TestADownloadThatABuildInterruptsIsResumed(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	big, daemon := s.bigLayer(), start(t, harness.DaemonOptions{Env: []string{"LAZYLAYER_TEST_DELAY=1s"}})
	var interrupted atomic.Bool
	var resumedAt atomic.Int64
	front := s.faultyFront(onlyWhile(func(r *http.Request) bool {
		first, last, isRange := wanted(r)
		isLong := r.Method == http.MethodGet && path.Base(r.URL.Path) == big.Digest.String() && (!isRange || last-first > big.Size/4)
		if isLong && interrupted.Swap(true) {
			resumedAt.Store(first)
			return false
		}
		return isLong
	}, tamper(func(w http.ResponseWriter, r *http.Request, status int, body []byte) {
		sendHalf(w, status, body)
		_, err := daemon.Build("FROM scratch")
		assert.NoError(t, err)
	})))
	s.build(daemon, printStamp, harness.ImportFlags(front+"/cache")...)
	awaitNative(t, daemon, 1)
	require.Greater(t, resumedAt.Load(), big.Size/8)
}

func TestAStepOfSomeSecondsFetchesOnlyWhatItReads(t *testing.T) {
	t.Parallel()
	for name, b := range backends {
		if !b.isLazy {
			continue
		}
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			cache := b.start(s).forOneBuild()
			s.buildAndStop(s.ours(), s.dockerfile(""), cache.flags(chunked)...)
			daemon := s.ours()
			s.build(daemon, "RUN head -c 3000000 /app/big > /dev/null; sleep 12", cache.importFlags()...)
			require.Less(t, statusOf(t, daemon).Total.Bytes, int64(16_000_000))

			daemon = start(t, harness.DaemonOptions{Env: []string{"LAZYLAYER_COMPLETE_AFTER=300ms"}})
			await := midStep(t, func() { assert.NoError(t, daemon.AwaitLog(" is local", 4, 2*time.Minute)) })
			s.build(daemon, "RUN "+readHereAndThere+"; "+await, cache.importFlags()...)
			for _, layer := range statusOf(t, daemon).Layers {
				require.GreaterOrEqual(t, layer.Bytes, layer.Size, "a longer step completes each layer")
				require.Less(t, layer.Bytes-layer.Size, int64(8<<10), "only the index is fetched twice")
			}
		})
	}
}

func TestCompletionCanBeTurnedOff(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	for setting, isOn := range map[string]bool{"0s": true, "Off": false} {
		daemon := start(t, harness.DaemonOptions{Env: []string{"LAZYLAYER_COMPLETE_AFTER= " + setting}})
		s.buildAndStop(daemon, s.dockerfile("RUN sleep 2"), s.importFlags()...)
		require.Equal(t, isOn, s.link.TakeTraffic().BytesDown > 2<<20, setting)
	}
	for _, wrong := range []string{"300", "-1s", "on", "5 min"} {
		command := exec.Command(must(host.Path(harness.Lazylayerd))(t), "buildkitd", "--root", t.TempDir())
		command.Env = []string{"LAZYLAYER_COMPLETE_AFTER=" + wrong}
		_, stderr, exit := finish(t, command)
		require.Contains(t, stderr, "LAZYLAYER_COMPLETE_AFTER="+strconv.Quote(wrong)+" is not a duration such as 90s or 5m, nor off")
		require.Equal(t, 2, exit)
	}
}

func TestTheToolsFetchOnlyIndexesTwice(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	noRanges := onRanges(new(atomic.Int32), always, answerWith(http.StatusNotImplemented))
	for name, c := range map[string]struct {
		play      fault
		arguments []string
		// abandoned is how many bytes may be wasted on the response that reveals that the front
		// does not support ranges.
		abandoned int64
	}{
		"verify":             {noFault, []string{"verify"}, 0},
		"cat":                {noFault, []string{"cat", "/app/big"}, 0},
		"cat without ranges": {noRanges, []string{"cat", "/app/big"}, 12 << 20},
		"convert":            {noFault, []string{"convert", "oci:" + t.TempDir() + "/layout"}, 0},
	} {
		s.run(name, func(s *scene) {
			var sent sentBytes
			front := s.faultyFront(firstOf(c.play, sent.count))
			printed(s.T, slices.Insert(slices.Clone(c.arguments), 1, front+"/cache")...)
			require.Greater(s, sent.of(s.bigLayer().Digest), int64(24_000_000))
			for _, layer := range s.cacheLayers() {
				require.LessOrEqual(s, sent.of(layer.Digest), layer.Size+s.indexSize(layer)+min(layer.Size, c.abandoned))
			}
		})
	}
}
