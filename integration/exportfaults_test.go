package integration

// These tests check that an export outlasts passing faults, and loses nothing to them.

import (
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// onRegistryAndBucket runs a test on an empty cache of each type, behind a front.
func onRegistryAndBucket(t *testing.T, test func(s *scene, through func(fault) testCache)) {
	t.Parallel()
	t.Run("registry", func(t *testing.T) {
		s := newScene(t)
		test(s, func(play fault) testCache {
			attributes := "type=registry,ref=" + s.faultyFront(play) + "/cache"
			return testCache{from: attributes, to: attributes}
		})
	})
	t.Run("s3", func(t *testing.T) {
		s := newScene(t)
		b := s.startBucket()
		test(s, func(play fault) testCache {
			attributes := b.at(s.faultyFrontOf(b.Address, play)).attributes
			return testCache{from: attributes, to: attributes}
		})
	})
}

func isManifestPut(r *http.Request) bool {
	return r.Method == http.MethodPut && strings.Contains(r.URL.Path, "/manifests/")
}

func TestAPassingFaultCostsACacheNothing(t *testing.T) {
	onRegistryAndBucket(t, func(s *scene, through func(fault) testCache) {
		for _, attributes := range []string{withMounts, "cache-mounts=true"} {
			var faults atomic.Int32
			var sent sync.Map
			cache := through(firstOf(
				onlyWhile(func(r *http.Request) bool { return isManifestPut(r) && faults.Add(1) <= 3 }, answerWith(http.StatusBadGateway)),
				tamper(func(w http.ResponseWriter, r *http.Request, status int, body []byte) {
					if r.Method == http.MethodPut && !isManifestPut(r) && status < http.StatusMultipleChoices {
						_, again := sent.LoadOrStore(r.URL.Query().Get("digest")+strings.Split(r.URL.Path, "/uploads/")[0], true)
						assert.False(s, again, "%s is sent twice", r.URL)
					}
					w.WriteHeader(status)
					_, _ = w.Write(body)
				})))
			daemon := start(s.T, withRealPatience(harness.DaemonOptions{}))
			build := s.buildAndStop(daemon, s.onBase(mountStep("", "date +%N >> log")), cache.flags(attributes)...)
			require.NotContains(s, build.Progress, "exported without")
			requireFinds(s.T, s.buildAndStop(s.ours(), s.onBase(mountStep("", "true")), cache.importFlags()...), build)
		}
	})
}

func TestAnExportRepeatsARequestThatIsNeverAnswered(t *testing.T) {
	onRegistryAndBucket(t, func(s *scene, through func(fault) testCache) {
		var blobHung, manifestHung atomic.Bool
		cache := through(onlyWhile(func(r *http.Request) bool {
			if isManifestPut(r) {
				return !manifestHung.Swap(true)
			}
			return r.Method == http.MethodPut && !blobHung.Swap(true)
		}, takeAndHang))
		daemon := s.ours()
		daemon.Patience = 90 * time.Second
		stamp := stampOf(s.T, s.buildAndStop(daemon, s.smallDockerfile(changedStep(0)), cache.flags(chunked)...))
		requireLazyHit(s.T, s.buildAndStop(s.ours(), s.smallDockerfile(changedStep(1)), cache.importFlags()...), stamp)
	})
}

func TestAnExportLogsInAgainAndObeysRetryAfter(t *testing.T) {
	s := newScene(t)
	gate := newTokenGate(t, tokenRefusals["401 that says why"])
	expireOnce := sync.OnceFunc(gate.expire)
	front := s.faultyFront(gate.before(func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		if r.Method == http.MethodPost { // the upload's PUT then has an expired token
			expireOnce()
		}
		registry.ServeHTTP(w, r)
	}))
	daemon := s.loggedIn(front, harness.DaemonOptions{})
	must(daemon.Build(s.smallDockerfile(""), harness.ExportFlags(front+"/cache", chunked)...))(t)
	require.Positive(t, gate.refused.Load())
	s.requireChunked(s.cacheLayers())

	var throttled atomic.Int32
	front = s.faultyFront(onlyWhile(func(r *http.Request) bool { return putsOf("/manifests/latest")(r) && throttled.Add(1) > 0 },
		answerWith(http.StatusTooManyRequests, "Retry-After", "3600")))
	build, err := daemon.Build(s.smallDockerfile(""), harness.ExportFlags(front+"/other", chunked)...)
	requireFailure(t, build, err, "429 Too Many Requests")
	require.EqualValues(t, 1, throttled.Load())
}

func TestAnExportOutlastsAFaultOfABlobsSource(t *testing.T) {
	s := newScene(t)
	stamp, big := s.fill(s.ours(), chunked), s.bigLayer().Digest.String()
	var hasFailed atomic.Bool
	front := s.faultyFront(onlyWhile(func(r *http.Request) bool {
		return strings.HasSuffix(r.URL.Path, big) && !isProbe(r.Header.Get("Range")) && !hasFailed.Swap(true)
	}, answerWith(http.StatusBadGateway)))
	other := startRegistry(t, t.TempDir()).Address + "/cache"
	s.buildAndStop(s.ours(), s.dockerfile(""), append(harness.ImportFlags(front+"/cache"), harness.ExportFlags(other, chunked)...)...)
	require.True(t, hasFailed.Load())
	requireLazyHit(t, s.build(s.ours(), printStamp, harness.ImportFlags(other)...), stamp)
}

func TestAnExportMountsBlobsFromAnotherRepository(t *testing.T) {
	s := newScene(t)
	dockerfile := s.lazyBase() + newStamp
	s.link.TakeTraffic()
	s.buildAndStop(s.ours(), dockerfile, s.cacheFlags(chunked)...)
	require.Less(t, s.link.TakeTraffic().BytesUp, int64(64<<10))
	require.Subset(t, digestsOf(s.cacheLayers()), digestsOf(s.layersOf("base")))
}

func TestABucketsOldBlobsAreTouched(t *testing.T) {
	s := newScene(t)
	var copies atomic.Int32
	b := s.startBucket()
	b = b.at(s.faultyFrontOf(b.Address, func(w http.ResponseWriter, r *http.Request, bucket http.Handler) {
		if r.Header.Get("X-Amz-Copy-Source") != "" {
			copies.Add(1)
		}
		bucket.ServeHTTP(w, r)
	}))
	daemon, dockerfile := s.ours(), s.smallDockerfile("")
	for range 2 {
		must(daemon.Build(dockerfile, b.flags(chunked)...))(t)
	}
	require.Zero(t, copies.Load())
	must(daemon.Build(dockerfile, b.flags(chunked+",touch_refresh=0s")...))(t)
	require.EqualValues(t, 4, copies.Load())
	requireLazyHit(t, s.buildAndStop(s.ours(), dockerfile+"RUN sha256sum /base/unread", "--import-cache", b.attributes), unreadSum)
}

func TestAMountThatTheDiskHasNoRoomToPackIsLeftOut(t *testing.T) {
	s := newScene(t)
	daemon := start(t, harness.DaemonOptions{
		Wrapper: after(`mkdir "$HOME/state"; mount -t tmpfs -o size=150m none "$HOME/state"`), Flags: []string{"--oci-worker-gc=false"},
	})
	dockerfile := s.onBase(mountStep("", "head -c 70000000 /dev/urandom > big"), mountStep(",id=small", "echo x > x"))
	build := must(daemon.Build(dockerfile, s.cacheFlags(withMounts)...))(t)
	require.Regexp(t, `cache mount "/c" is not exported: .*no room`, build.Progress)
	require.Equal(t, []string{"small"}, s.storedIDs("cache"))
	require.Empty(t, linesAfter("found", s.buildAndStop(s.stock(), dockerfile, s.importFlags()...)))
}
