package integration

import (
	"fmt"
	"net/http"
	"path"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var bothModes = map[string]harness.DaemonOptions{"built in": {}, "snapshotter": {Program: harness.Buildkitd, Snapshotter: true}}

func TestTokensAndSignedURLsAreReusedUntilTheyExpire(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	for mode, options := range bothModes {
		s.run(mode, func(s *scene) {
			var redirects, reads, epoch atomic.Int32
			storage := s.faultyFront(func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
				if r.URL.Query().Get("signature") != fmt.Sprint("s3cr3t", epoch.Load()) {
					harness.Fail(w, r, http.StatusForbidden)
					return
				}
				reads.Add(1)
				registry.ServeHTTP(w, r)
			})
			gate := newTokenGate(s.T, tokenRefusals["403"])
			front := s.faultyFront(gate.before(onRangesCountingReads(&redirects, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
				http.Redirect(w, r, fmt.Sprint("http://", storage, r.URL.Path, "?signature=s3cr3t", epoch.Load()), http.StatusTemporaryRedirect)
			})))
			var redirectsBefore, readsBefore int32
			expire := midStep(s.T, func() {
				redirectsBefore, readsBefore = redirects.Load(), reads.Load()
				epoch.Add(1)
			})
			requireLazyHit(s.T, s.build(s.loggedIn(front, options), readAll("head -c 4000000 /app/big > /dev/null; "+expire+";"), harness.ImportFlags(front+"/cache")...), root)

			layers := int32(len(s.cacheLayers()))
			require.LessOrEqual(s, redirectsBefore, layers)
			require.Greater(s, readsBefore, redirectsBefore+3)
			// Each of the reads that are in flight when the URL expires asks once for a new URL.
			require.Greater(s, redirects.Load(), redirectsBefore)
			require.Less(s, redirects.Load()-redirectsBefore, reads.Load()-readsBefore)
			require.LessOrEqual(s, gate.issued.Load(), int32(2), "one for each process that has the password")
		})
	}
}

func TestRequestsPerRegistryAreCapped(t *testing.T) {
	s := newScene(t)
	tars := [][]byte{must(harness.BusyboxLayer())(t)}
	for i := range 24 {
		tars = append(tars, harness.Tar(textFile(strconv.Itoa(i))))
	}
	require.NoError(t, s.registry.PushImage("tall", ocispec.ImageConfig{}, tars...))
	convert(t, s.ref("tall"), s.ref("tall"))
	for want, options := range map[int]harness.DaemonOptions{16: {}, 3: {Config: "[system]\nmaxRegistryConcurrency = 3"}} {
		var mu sync.Mutex
		var open, most int
		count := func(change int) (peak int) {
			mu.Lock()
			defer mu.Unlock()
			open += change
			most = max(most, open)
			return most
		}
		front := s.faultyFront(onRanges(new(atomic.Int32), always, func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
			// Hold the first range requests until the expected number is open at once, or the deadline passes.
			for peak, deadline := count(1), time.Now().Add(10*time.Second); peak < want && time.Now().Before(deadline); peak = count(0) {
				time.Sleep(10 * time.Millisecond)
			}
			time.Sleep(50 * time.Millisecond)
			count(-1)
			registry.ServeHTTP(w, r)
		}))
		requireLazyHit(t, s.buildAndStop(start(t, options), "FROM "+front+"/tall\nRUN cat /23"), "23")
		require.Equal(t, want, count(0))
	}
}

func TestRepeated429sBecomeOneDownload(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	for mode, options := range bothModes {
		s.run(mode, func(s *scene) {
			var throttling atomic.Bool
			var refused, downloads atomic.Int32
			big := s.bigLayer().Digest.String()
			front := s.faultyFront(onlyWhile(func(r *http.Request) bool { return throttling.Load() && path.Base(r.URL.Path) == big },
				func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
					if r.Header.Get("Range") != "" {
						refused.Add(1)
						harness.Fail(w, r, http.StatusTooManyRequests)
						return
					}
					downloads.Add(1)
					registry.ServeHTTP(w, r)
				}))
			daemon := start(s.T, options)
			requireLazyHit(s.T, s.build(daemon, readAll(midStep(s.T, func() { throttling.Store(true) })+";"), harness.ImportFlags(front+"/cache")...), root)
			require.EqualValues(s, 1, downloads.Load())
			require.GreaterOrEqual(s, refused.Load(), int32(3))
			require.LessOrEqual(s, refused.Load(), int32(2+16), "only ranges that were under way at the third")
			require.Contains(s, daemon.Log(), "layer "+big+" was downloaded whole")
			if !options.Snapshotter {
				require.Regexp(s, "build summary: .*downloaded whole: .*429", daemon.Log())
			}
		})
	}
}
