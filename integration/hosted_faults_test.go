package integration

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// replacing returns a fault that replaces text in the body of each response.
func replacing(old, replacement string) fault {
	return tamper(func(w http.ResponseWriter, _ *http.Request, status int, body []byte) {
		w.Header().Del("Content-Length")
		w.WriteHeader(status)
		_, _ = w.Write(bytes.ReplaceAll(body, []byte(old), []byte(replacement)))
	})
}

// withSignedURL replaces a request's credentials with a signed URL.
func (a azblob) withSignedURL(r *http.Request) {
	_, blob, _ := strings.Cut(r.URL.Path, "/"+a.Name+"/")
	signed, err := a.SignedURL(blob, false, time.Now().Add(time.Hour))
	assert.NoError(a, err)
	_, r.URL.RawQuery, _ = strings.Cut(signed, "?")
	r.Header.Del("Authorization")
}

// signingAgain lets a fault change a request's range.
// The account key's signature covers the Range header, so a changed request needs new credentials.
func (a azblob) signingAgain(play fault) fault {
	return func(w http.ResponseWriter, r *http.Request, storage http.Handler) {
		signed := r.Header.Get("Range")
		play(w, r, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Range") != signed {
				a.withSignedURL(r)
			}
			if r.Header.Get("Range") == "" {
				r.Header.Del("Range")
			}
			storage.ServeHTTP(w, r)
		}))
	}
}

// inTurn cycles through the faults, using one for each request.
func inTurn(faults ...fault) fault {
	var turn atomic.Int32
	return func(w http.ResponseWriter, r *http.Request, behind http.Handler) {
		faults[int(turn.Add(1))%len(faults)](w, r, behind)
	}
}

// withDebugLog starts a daemon with --debug. When the test ends, the log must contain no key, token or signed URL.
func (s *scene) withDebugLog(options harness.DaemonOptions) *harness.Daemon {
	options.Flags = []string{"--debug"}
	daemon := start(s.T, options)
	daemon.Patience = 3 * time.Minute
	s.Cleanup(func() { requireNoSecret(s.T, daemon.Log()) })
	return daemon
}

func requireNoSecret(t *testing.T, text string) {
	t.Helper()
	require.NotRegexp(t, harness.AzureKey+`|sig=|eyJ\w+\.eyJ`, text)
}

func TestReadsGoOnThroughFaultsOfTheStorage(t *testing.T) {
	onBothHosted(t, func(s *scene, through hostedCache) {
		root := rootOf(s.T, s.buildAndStop(s.ours(), s.dockerfile(describeRoot), through(s, noFault).flags(chunked)...))
		readAllThrough := func(s *scene, play fault) (log string) {
			daemon := s.withDebugLog(harness.DaemonOptions{})
			build := s.buildAndStop(daemon, s.dockerfile(readAll("")), through(s, play).importFlags()...)
			requireLazyHit(s.T, build, root)
			require.Contains(s, build.Progress, "4 layers mounted lazily")
			return daemon.Log()
		}
		s.run("faults that pass", func(s *scene) {
			var played atomic.Int32
			var hasStalled atomic.Bool
			readAllThrough(s, firstOf(
				onRanges(new(atomic.Int32), func(r *http.Request) bool { first, last, _ := wanted(r); return last > first && !hasStalled.Swap(true) }, stall),
				onRanges(&played, atFirstTry(), inTurn(slices.Collect(maps.Values(passingFaults))...))))
			require.GreaterOrEqual(s, int(played.Load()), len(passingFaults))
		})
		s.run("odd answers", func(s *scene) {
			var played atomic.Int32
			readAllThrough(s, onRanges(&played, always, inTurn(slices.Collect(maps.Values(oddAnswers))...)))
			require.GreaterOrEqual(s, int(played.Load()), len(oddAnswers))
		})
		s.run("no ranges", func(s *scene) {
			var played atomic.Int32
			log := readAllThrough(s, onRanges(&played, always, inTurn(askInstead(func(int64, int64) string { return "" }), answerWith(http.StatusRequestedRangeNotSatisfiable))))
			require.Contains(s, log, "was downloaded whole")
			require.LessOrEqual(s, int(played.Load()), 3*4, "for each layer: the early probe, the read of its index and the first of its files")
		})
		s.run("a redirect to another host", func(s *scene) {
			var redirected, leaked atomic.Int32
			var waiting sync.Map
			elsewhere := s.faultyFront(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
				if r.Header.Get("Authorization")+r.Referer() != "" {
					leaked.Add(1)
				}
				serve, _ := waiting.Load(r.URL.Path)
				serve.(http.HandlerFunc)(w, r)
			})
			readAllThrough(s, onRanges(new(atomic.Int32), always, func(w http.ResponseWriter, r *http.Request, storage http.Handler) {
				path := fmt.Sprint("/", redirected.Add(1))
				waiting.Store(path, http.HandlerFunc(func(w http.ResponseWriter, next *http.Request) { storage.ServeHTTP(w, r.Clone(next.Context())) }))
				http.Redirect(w, r, "http://"+elsewhere+path+"?sig=s3cr3t", http.StatusTemporaryRedirect)
			}))
			require.Positive(s, redirected.Load())
			require.Zero(s, leaked.Load())
		})
		s.run("an outage", func(s *scene) {
			var down outage
			cache := through(s, onlyWhile(down.applies, slowDown))
			build := s.build(start(s.T, withRealPatience(harness.DaemonOptions{})), readAll(midStep(s.T, down.arm)+";"), cache.importFlags()...)
			requireLazyHit(s.T, build, root)
			require.Regexp(s, `lazylayer: waiting for (GitHub's cache|the azblob container "\w+"): 503 Service Unavailable`, build.Progress)
		})
		for name, c := range map[string]struct {
			play  fault
			wants []string
		}{
			"a refusal": {answerWith(http.StatusForbidden), []string{"403 Forbidden", retryText}},
			"resets":    {reset, []string{"giving up after", retryText}},
			"wrong bytes": {tamper(func(w http.ResponseWriter, _ *http.Request, status int, body []byte) {
				body[len(body)/2] ^= 1
				w.WriteHeader(status)
				_, _ = w.Write(body)
			}), []string{"does not match its digest"}},
		} {
			s.run(name+" under a step", func(s *scene) {
				var broken, mended atomic.Bool
				cache := through(s, onRanges(new(atomic.Int32), func(*http.Request) bool { return broken.Load() && !mended.Load() }, c.play))
				careless := s.dockerfile("RUN " + midStep(s.T, func() { broken.Store(true) }) + "; cp /app/big /copy; true\nRUN mv /copy /app/big\n" + readAll(""))
				daemon := s.withDebugLog(harness.DaemonOptions{})
				build, err := daemon.Build(careless, cache.importFlags()...)
				requireFailure(s.T, build, err, append(c.wants, "layer sha256:")...)
				requireNoSecret(s.T, build.Progress)
				mended.Store(true)
				requireLazyHit(s.T, must(daemon.Build(careless, cache.importFlags()...))(s.T), root)
			})
		}
	})
}

func isBlock(r *http.Request) bool { return r.URL.Query().Get("comp") == "block" }

func TestUploadsAreParallelAndOutlastFaults(t *testing.T) {
	onBothHosted(t, func(s *scene, through hostedCache) {
		// The 24 MB layer is uploaded in three blocks.
		// Each block waits for the others, and each PUT fails on its first try.
		var waiting, puts atomic.Int32
		var seen sync.Map
		together := make(chan struct{})
		cache := through(s, firstOf(
			onlyWhile(func(r *http.Request) bool {
				_, again := seen.LoadOrStore(r.Method+r.URL.Path+url.Values{"comp": r.URL.Query()["comp"], "id": r.URL.Query()["blockid"]}.Encode(), true)
				return r.Method == http.MethodPut && !again
			}, inTurn(reset, slowDown, answerWith(http.StatusTooManyRequests))),
			func(w http.ResponseWriter, r *http.Request, storage http.Handler) {
				if r.Method == http.MethodPut {
					puts.Add(1)
				}
				if isBlock(r) {
					if waiting.Add(1) == 3 {
						close(together)
					}
					select {
					case <-together:
					case <-time.After(time.Minute):
						s.Error("the blocks are sent one at a time")
					}
				}
				storage.ServeHTTP(w, r)
			}))
		// For these cache types, stock would ignore the compression attribute and write gzip.
		daemon := s.withDebugLog(withRealPatience(harness.DaemonOptions{}))
		root := rootOf(s.T, s.buildAndStop(daemon, s.dockerfile(describeRoot), cache.flags(usersFlags)...))
		require.EqualValues(s, 3, waiting.Load())
		require.LessOrEqual(s, puts.Load(), int32(10), "five layers, a manifest, a container, and two more blocks with their list")
		build := s.buildAndStop(s.stock(), s.dockerfile(readAll("")), through(s, noFault).importFlags()...)
		require.True(s, build.Printed(root), build.Progress)
	})
}

func TestHostedLayersAreSentWhileLaterStepsRun(t *testing.T) {
	onBothHosted(t, func(s *scene, through hostedCache) {
		var sent uploads
		cache := through(s, func(w http.ResponseWriter, r *http.Request, storage http.Handler) {
			if r.Method == http.MethodPut && !isBlock(r) && r.URL.Query().Get("restype") == "" {
				defer sent.finished.Add(1)
			}
			r.Body = countedBody{r.Body, &sent.bytes}
			storage.ServeHTTP(w, r)
		})
		daemon := s.ours()
		build, err := daemon.Build(s.smallDockerfile("RUN "+sent.await(s.T, 4)+" && exit 7"), cache.flags(chunked+",on-failure=false")...)
		requireFailure(s.T, build, err, "exit code: 7")
		_, executed := s.buildAndStop(s.ours(), s.smallDockerfile(""), cache.importFlags()...).Runs()
		require.Equal(s, 2, executed, "the early uploads write no manifest")

		require.Greater(s, sent.bytes.Swap(0), int64(5_000_000))
		s.buildAndStop(daemon, s.smallDockerfile(""), cache.flags(chunked)...)
		require.Less(s, sent.bytes.Load(), int64(20_000), "the export finds them there")
	})
}

func TestHostedCachesCarryProfiles(t *testing.T) {
	onBothHosted(t, func(s *scene, through hostedCache) {
		const read = " && dd if=/app/big bs=1M skip=8 count=8 status=none | tee /dev/null | wc -c"
		var asked atomic.Int64
		cache := through(s, func(w http.ResponseWriter, r *http.Request, storage http.Handler) {
			if first, last, ok := wanted(r); ok {
				asked.Add(last + 1 - first)
			}
			storage.ServeHTTP(w, r)
		})
		s.buildAndStop(s.ours(), s.dockerfile(""), cache.flags(chunked)...)
		s.buildAndStop(s.ours(), s.dockerfile("RUN true"+read), cache.flags(chunked)...)
		asked.Store(0)
		awaitPrefetch := midStep(s.T, func() {
			assert.Eventually(s, func() bool { return asked.Load() >= 8<<20 }, 30*time.Second, 10*time.Millisecond, "nothing is fetched before the step reads")
		})
		requireLazyHit(s.T, s.buildAndStop(s.ours(), s.dockerfile("RUN "+awaitPrefetch+read), cache.importFlags()...), "8388608")
	})
}

func TestAMissingHostedBlobIsAMissAndTheRestIsExported(t *testing.T) {
	onBothHosted(t, func(s *scene, through hostedCache) {
		cache := through(s, noFault)
		stamp := stampOf(s.T, s.buildAndStop(s.ours(), s.dockerfile(""), cache.flags(chunked)...))
		for _, options := range []harness.DaemonOptions{{}, lazinessOff} {
			cache.loseLargest()
			rebuilt := stampOf(s.T, s.buildAndStop(start(s.T, options), s.dockerfile(printStamp), cache.flags(chunked)...))
			require.NotEqual(s, stamp, rebuilt)
			stamp = rebuilt
		}
		daemon := s.ours()
		requireLazyHit(s.T, s.build(daemon, changedStep(0), cache.importFlags()...), stamp)
		require.Equal(s, "lazy lazy lazy lazy", waysOf(statusOf(s.T, daemon)))
	})
}

func TestAManifestThatCannotBeReadIsNamedAndReplaced(t *testing.T) {
	onBothHosted(t, func(s *scene, through hostedCache) {
		daemon := s.ours()
		const dockerfile = "FROM scratch\nCOPY Dockerfile /"
		must(daemon.Build(dockerfile, through(s, noFault).flags(chunked)...))(s.T)
		for want, play := range map[string]fault{
			"it is not a cache's manifest": answerWith(http.StatusOK),
			"larger than importers accept": answerWith(http.StatusOK, "Content-Length", "70000000"),
		} {
			isManifest := func(r *http.Request) bool { return r.Method == http.MethodGet && r.URL.Query().Get("restype") == "" }
			require.Contains(s, must(daemon.Build(dockerfile, through(s, onlyWhile(isManifest, play)).flags(chunked)...))(s.T).Progress, want)
		}
	})
}

// No object store checks an upload against the digest in its name, and all later builds would trust a corrupt blob.
func TestAnExportPassesOnNoBlobThatDiffersFromItsDigest(t *testing.T) {
	s := newScene(t)
	g := s.startGitHub()
	s.buildAndStop(s.stock(), s.smallDockerfile(""), s.cacheFlags("compression=gzip")...)
	layer := s.cacheLayers()[0].Digest
	front := s.faultyFront(onlyWhile(func(r *http.Request) bool {
		return r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, layer.String())
	},
		func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
			registry.ServeHTTP(flippingWriter{w}, r)
		}))
	build, err := s.ours().Build(strings.Replace(s.smallDockerfile(""), s.address, front, 1), append(harness.ImportFlags(front+"/cache"), "--export-cache", g.cache(harness.GitHubMain).to+",mode=max")...)
	requireFailure(t, build, err, layer.String())
	for _, entry := range g.Entries() {
		require.NotContains(t, entry.Key, layer.String())
		require.NotContains(t, entry.Key, "index")
	}
}

type flippingWriter struct{ http.ResponseWriter }

func (w flippingWriter) Write(p []byte) (int, error) {
	flipped := slices.Clone(p)
	flipped[0] ^= 1
	n, err := io.Copy(w.ResponseWriter, bytes.NewReader(flipped))
	return int(n), err
}
