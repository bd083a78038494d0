package integration

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// fillAndDescribe exports the cache, and returns the line that describeRoot prints for the freshly built layers.
func (s *scene) fillAndDescribe() (root string) {
	return rootOf(s.T, s.buildAndStop(s.ours(), s.dockerfile(describeRoot), s.cacheFlags(chunked)...))
}

// readAll returns describeRoot with a changed command, so that the step is not a cache hit.
// before is empty, or a command that ends in a semicolon and runs first.
func readAll(before string) string {
	return strings.Replace(describeRoot, "RUN ", "RUN "+before+" true; ", 1)
}

func (s *scene) requireAllRead(daemon *harness.Daemon, registry, root string) harness.Build {
	s.Helper()
	daemon.Patience = 3 * time.Minute
	build := s.buildAndStop(daemon, s.dockerfile(readAll("")), harness.ImportFlags(registry+"/cache")...)
	requireLazyHit(s.T, build, root)
	return build
}

func TestReadsGoOnThroughFaultsOfTheRegistry(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	through := func(name string, choose func(*http.Request) bool, play fault) {
		s.run(name, func(s *scene) {
			var played atomic.Int32
			build := s.requireAllRead(s.ours(), s.faultyFront(onRanges(&played, choose, play)), root)
			require.Contains(s, build.Progress, "4 layers mounted lazily")
			require.Positive(s, played.Load())
		})
	}
	for name, play := range passingFaults {
		through(name, atFirstTry(), play)
	}
	for name, play := range oddAnswers {
		through(name, always, play)
	}
	var stalled atomic.Bool
	through("stalled", func(*http.Request) bool { return !stalled.Swap(true) }, stall)

	big, first := s.bigLayer(), atFirstTry()
	through("damaged on the way", func(r *http.Request) bool {
		from, to, ok := rangeOf(r, big.Digest)
		return ok && from <= big.Size/2 && big.Size/2 <= to && first(&http.Request{URL: r.URL})
	}, tamper(func(w http.ResponseWriter, r *http.Request, status int, body []byte) {
		from, _, _ := wanted(r)
		body[big.Size/2-from] ^= 1
		w.WriteHeader(status)
		_, _ = w.Write(body)
	}))

	s.run("HEAD is refused", func(s *scene) {
		s.requireAllRead(s.ours(), s.faultyFront(func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
			if r.Method == http.MethodHead {
				harness.Fail(w, r, http.StatusMethodNotAllowed)
				return
			}
			registry.ServeHTTP(w, r)
		}), root)
	})
}

func TestARegistryWithoutRangesCostsOneDownload(t *testing.T) {
	s := newScene(t)
	root, big := s.fillAndDescribe(), s.bigLayer().Digest
	for name, play := range map[string]fault{
		"ignored": askInstead(func(int64, int64) string { return "" }),
		"416":     answerWith(http.StatusRequestedRangeNotSatisfiable),
		"501":     answerWith(http.StatusNotImplemented),
	} {
		s.run(name, func(s *scene) {
			var played atomic.Int32
			daemon := s.ours()
			s.requireAllRead(daemon, s.faultyFront(onRangesCountingReads(&played, play)), root)
			require.Contains(s, daemon.Log(), "layer "+big.String()+" was downloaded whole")
			require.LessOrEqual(s, int(played.Load()), 2*len(s.cacheLayers()), "one request finds it out, and one downloads")
		})
	}
	s.run("behind the snapshotter", func(s *scene) {
		var played atomic.Int32
		front := s.faultyFront(onRanges(&played, always, answerWith(http.StatusBadRequest)))
		s.requireAllRead(start(s.T, harness.DaemonOptions{Program: harness.Buildkitd, Snapshotter: true}), front, root)
		require.LessOrEqual(s, int(played.Load()), 2*len(s.cacheLayers()))
	})
}

func TestALastingFaultFailsTheStepAndNotTheNextBuild(t *testing.T) {
	s := newScene(t)
	root, big := s.fillAndDescribe(), s.bigLayer().Digest
	for cause, play := range map[string]fault{
		"503 Service Unavailable": answerWith(http.StatusServiceUnavailable),
		"429 Too Many Requests":   answerWith(http.StatusTooManyRequests, "Retry-After", "3600"),
		"403 Forbidden":           answerWith(http.StatusForbidden),
	} {
		s.run(cause, func(s *scene) {
			var broken, mended atomic.Bool
			front := s.faultyFront(onRanges(new(atomic.Int32), func(*http.Request) bool { return broken.Load() && !mended.Load() }, play))
			daemon, flags := s.ours(), harness.ImportFlags(front+"/cache")
			daemon.Patience = 3 * time.Minute
			careless := s.dockerfile("RUN " + midStep(s.T, func() { broken.Store(true) }) + "; cp /app/big /copy; true\nRUN mv /copy /app/big\n" + readAll(""))
			build, err := daemon.Build(careless, flags...)
			requireFailure(s.T, build, err, "layer "+big.String(), cause, retryText)
			mended.Store(true)
			requireLazyHit(s.T, must(daemon.Build(careless, flags...))(s.T), root)
		})
	}
}

// tokenGate emulates a registry's token authentication. Its tokens expire when the test calls expire.
type tokenGate struct {
	realm           string
	current         atomic.Int32
	refused, issued atomic.Int32
	// refuse answers a request whose token has expired. The WWW-Authenticate header is already set.
	refuse http.HandlerFunc
}

const tokenPrefix = "s3cr3t-token-"

func newTokenGate(t *testing.T, refuse http.HandlerFunc) *tokenGate {
	g := &tokenGate{refuse: refuse}
	realm := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, basic, _ := r.BasicAuth(); basic != password && r.FormValue("password") != password {
			harness.Fail(w, r, http.StatusUnauthorized)
			return
		}
		g.issued.Add(1)
		fmt.Fprintf(w, `{"access_token":"%s%d","expires_in":3600}`, tokenPrefix, g.current.Load())
	}))
	t.Cleanup(realm.Close)
	g.realm = realm.URL
	return g
}

func (g *tokenGate) expire() { g.current.Add(1) }

func (g *tokenGate) before(next fault) fault {
	return func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		shown := r.Header.Get("Authorization")
		if shown == fmt.Sprint("Bearer ", tokenPrefix, g.current.Load()) {
			next(w, r, registry)
			return
		}
		w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm=%q,service="test",scope="repository:cache:pull"`, g.realm))
		if shown == "" {
			harness.Fail(w, r, http.StatusUnauthorized)
			return
		}
		g.refused.Add(1)
		g.refuse(w, r)
	}
}

var tokenRefusals = map[string]http.HandlerFunc{
	"401 that says why": func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Www-Authenticate"][0] += `,error="invalid_token"`
		harness.Fail(w, r, http.StatusUnauthorized)
	},
	"bare 401": func(w http.ResponseWriter, r *http.Request) { harness.Fail(w, r, http.StatusUnauthorized) },
	"403": func(w http.ResponseWriter, r *http.Request) {
		w.Header().Del("WWW-Authenticate")
		harness.Fail(w, r, http.StatusForbidden)
	},
}

// loggedIn starts a daemon whose client knows the registry's password. So does its snapshotter, if it has one.
func (s *scene) loggedIn(registry string, options harness.DaemonOptions) *harness.Daemon {
	login := dockerConfig(s.T, registry, password)
	if options.Flags = []string{"--debug"}; options.Snapshotter {
		options.Env = login
	}
	daemon := start(s.T, options)
	daemon.Env, daemon.Patience = append(daemon.Env, login...), 3*time.Minute
	s.Cleanup(func() { require.NotContains(s, daemon.Log(), "s3cr3t") })
	return daemon
}

func TestATokenThatExpiresUnderAStepIsRenewed(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	for name, refuse := range tokenRefusals {
		for mode, options := range bothModes {
			s.run(name+", "+mode, func(s *scene) {
				gate := newTokenGate(s.T, refuse)
				front := s.faultyFront(gate.before(noFault))
				requireLazyHit(s.T, s.build(s.loggedIn(front, options), readAll(midStep(s.T, gate.expire)+";"), harness.ImportFlags(front+"/cache")...), root)
				require.Positive(s, gate.refused.Load())
			})
		}
	}
}

func TestABuildGoesOnWhenTheSessionThatImportedItsLayersEnds(t *testing.T) {
	s := newScene(t)
	root, gate := s.fillAndDescribe(), newTokenGate(t, tokenRefusals["401 that says why"])
	front, elsewhere := s.faultyFront(gate.before(noFault)), startRegistry(t, t.TempDir()).Address
	daemon := s.loggedIn(front, harness.DaemonOptions{})
	var running atomic.Bool
	firstHasGone := make(chan struct{})
	letGo := sync.OnceFunc(func() { close(firstHasGone) })
	defer letGo()
	shared := s.dockerfile("RUN " + midStep(t, func() {
		running.Store(true)
		<-firstHasGone
	}) + " && head -c 9000000 /app/big | wc -c\n")
	startBuild := func(isReady func(*harness.Process) bool, flags ...string) *harness.Process {
		arguments := append(must(harness.BuildArguments(tempDir(t), shared))(t), harness.ImportFlags(front+"/cache")...)
		client := must(harness.StartProcess(daemon.Buildctl(append(arguments, flags...)...), isReady))(t)
		t.Cleanup(func() { _ = client.Stop() })
		return client
	}
	first := startBuild(func(*harness.Process) bool { return running.Load() })
	second := startBuild(func(p *harness.Process) bool { return strings.Contains(p.Log(), "RUN wget") }, harness.ExportFlags(elsewhere+"/cache", chunked)...)
	require.NoError(t, first.Kill())
	gate.expire()
	letGo()
	second.AwaitExit()
	require.True(t, second.State().Success(), second.Log())
	require.True(t, harness.Build{Progress: second.Log()}.Printed("9000000"), second.Log())
	s.requireAllRead(s.ours(), elsewhere, root)
}

func TestSignedURLsExpireAndSeeNoCredentials(t *testing.T) {
	s := newScene(t)
	root, gate := s.fillAndDescribe(), newTokenGate(t, tokenRefusals["403"])
	var leaked, expired atomic.Int32
	refusals := []int{http.StatusForbidden, http.StatusBadRequest, http.StatusUnauthorized}
	expiring := onRanges(&expired, atFirstTry(), func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		w.Header().Set("WWW-Authenticate", `Basic realm="storage"`)
		harness.Fail(w, r, refusals[int(expired.Load())%len(refusals)])
	})
	storage := s.faultyFront(func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		if _, _, ours := wanted(r); ours && r.Header.Get("Authorization") != "" {
			leaked.Add(1)
		}
		expiring(w, r, registry)
	})
	front := s.faultyFront(gate.before(onRanges(new(atomic.Int32), always, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		http.Redirect(w, r, "http://"+storage+r.URL.Path+"?signature=s3cr3t", http.StatusTemporaryRedirect)
	})))
	s.requireAllRead(s.loggedIn(front, harness.DaemonOptions{}), front, root)
	require.Greater(t, int(expired.Load()), len(refusals))
	require.Zero(t, leaked.Load())
}

func TestRegistrySettingsKeepLayersLazy(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	requireLazy := func(s *scene, registry, config string) {
		daemon := start(s.T, harness.DaemonOptions{Config: config})
		requireLazyHit(s.T, s.build(daemon, printStamp, harness.ImportFlags(registry+"/cache")...), stamp)
		require.Less(s, statusOf(s.T, daemon).Total.Bytes, int64(4<<20))
	}
	s.run("a private CA and a client certificate", func(s *scene) {
		certificate, key := selfSigned(s.T)
		clients := x509.NewCertPool()
		clients.AppendCertsFromPEM(must(os.ReadFile(certificate))(s.T))
		server := s.unstartedFront(noFault)
		server.TLS = &tls.Config{Certificates: []tls.Certificate{must(tls.LoadX509KeyPair(certificate, key))(s.T)}, ClientCAs: clients, ClientAuth: tls.RequireAndVerifyClientCert}
		server.StartTLS()
		address := server.Listener.Addr().String()
		requireLazy(s, address, fmt.Sprintf("[registry.%q]\nhttp = false\nca = [%q]\nkeypair = [{key = %q, cert = %[2]q}]", address, certificate, key))
	})
	s.run("a mirror over plain HTTP", func(s *scene) {
		upstream := s.faultyFront(answerWith(http.StatusNotFound))
		requireLazy(s, upstream, fmt.Sprintf("[registry.%q]\nmirrors = [%q]\n[registry.%[2]q]\nhttp = true", upstream, s.address))
	})
}
