package integration

import (
	"bufio"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// eitherScheme accepts TLS and plain HTTP on one port, so that a URL can change its scheme and nothing else.
type eitherScheme struct {
	net.Listener
	config *tls.Config
}

func (l eitherScheme) Accept() (net.Conn, error) {
	const tlsHandshake = 0x16
	connection, err := l.Listener.Accept()
	peeked := peekedConnection{connection, bufio.NewReader(connection)}
	return &undecidedConnection{connection, sync.OnceValue(func() net.Conn {
		if first, err := peeked.reader.Peek(1); err == nil && first[0] == tlsHandshake {
			return tls.Server(peeked, l.config)
		}
		return peeked
	})}, err
}

type undecidedConnection struct {
	net.Conn
	decided func() net.Conn
}

func (c undecidedConnection) Read(dest []byte) (int, error)  { return c.decided().Read(dest) }
func (c undecidedConnection) Write(data []byte) (int, error) { return c.decided().Write(data) }

type peekedConnection struct {
	net.Conn
	reader *bufio.Reader
}

func (c peekedConnection) Read(dest []byte) (int, error) { return c.reader.Read(dest) }

// detour is a TLS front that sends its clients on: first to plain HTTP on its own port, and from there to another
// port. It notes which requests arrive there with credentials.
type detour struct {
	address, otherPort, certificate string
	// isBroken makes the detour fail for range requests and for uploads.
	isBroken atomic.Bool

	mu        sync.Mutex
	originals []*http.Request
	// arrivals has each kind of request that took the detour, and whether any of them had credentials.
	arrivals map[string]bool
}

const detourSignature = "s3cr3t-of-the-url"

func (s *scene) startDetour(behind string, guard fault) *detour {
	certificate, key := selfSigned(s.T)
	d := &detour{certificate: certificate, arrivals: map[string]bool{}}
	d.otherPort = s.faultyFrontOf(behind, d.arrive)
	server := s.unstartedFrontOf(behind, func(w http.ResponseWriter, r *http.Request, behind http.Handler) {
		if r.URL.Query().Has("sig") {
			d.arrive(w, r, behind)
		} else {
			firstOf(guard, d.sendOn)(w, r, behind)
		}
	})
	server.Listener = eitherScheme{server.Listener, &tls.Config{Certificates: []tls.Certificate{must(tls.LoadX509KeyPair(certificate, key))(s.T)}}}
	d.address = server.Listener.Addr().String()
	server.Start()
	return d
}

func isUpload(r *http.Request) bool { return strings.Contains(r.URL.Path, "/blobs/uploads/") }

// continueAt moves a registry's upload to another server.
func continueAt(address string) fault {
	return tamper(func(w http.ResponseWriter, _ *http.Request, status int, body []byte) {
		if location := w.Header().Get("Location"); strings.Contains(location, "?") {
			w.Header().Set("Location", "http://"+address+location+"&sig="+detourSignature)
		}
		w.WriteHeader(status)
		_, _ = w.Write(body)
	})
}

func (d *detour) sendOn(w http.ResponseWriter, r *http.Request, behind http.Handler) {
	switch {
	case isUpload(r):
		continueAt(d.address)(w, r, behind)
	case r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/blobs/") || strings.Contains(r.URL.Path, "/twirp/"):
		d.mu.Lock()
		defer d.mu.Unlock()
		d.originals = append(d.originals, r.Clone(r.Context()))
		http.Redirect(w, r, fmt.Sprintf("http://%s/%d?sig=%s", d.address, len(d.originals)-1, detourSignature), http.StatusTemporaryRedirect)
	default:
		behind.ServeHTTP(w, r)
	}
}

func (d *detour) note(kind string, r *http.Request) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.arrivals[kind] = d.arrivals[kind] || r.Header.Get("Authorization") != ""
}

func (d *detour) arrive(w http.ResponseWriter, r *http.Request, behind http.Handler) {
	place := map[string]string{d.address: "plain HTTP", d.otherPort: "another port"}[r.Host]
	challenge := answerWith(http.StatusUnauthorized, "WWW-Authenticate", `Bearer realm="http://`+d.otherPort+`/token",error="invalid_token"`)
	_, _, isRange := wanted(r)
	switch {
	case r.URL.Path == "/token":
		d.note("a login", r)
		harness.Fail(w, r, http.StatusForbidden)
		return
	case isUpload(r) && d.isBroken.Load():
		d.note("an upload to "+place, r)
		_, _ = io.Copy(io.Discard, r.Body)
		challenge(w, r, nil)
		return
	case isUpload(r):
		d.note("an upload to "+place, r)
		continueAt(d.otherPort)(w, r, behind)
		return
	case isRange:
		d.note("a range from "+place, r)
	}
	d.note("a redirect to "+place, r)
	var number int
	_, _ = fmt.Sscanf(r.URL.Path, "/%d", &number)
	d.mu.Lock()
	original := d.originals[number]
	d.mu.Unlock()
	switch {
	case isRange && d.isBroken.Load() && strings.HasPrefix(original.URL.Path, "/v2/"):
		challenge(w, r, nil)
	case isRange && d.isBroken.Load():
		panic(http.ErrAbortHandler)
	case r.Host == d.address:
		http.Redirect(w, r, "http://"+d.otherPort+r.URL.RequestURI(), http.StatusTemporaryRedirect)
	default:
		r.URL, r.Host, r.Header = original.URL, original.Host, original.Header
		behind.ServeHTTP(w, r)
	}
}

// take returns the kinds of requests that have arrived since the last call, and those that had credentials.
func (d *detour) take() (all, withCredentials []string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	all = slices.Sorted(maps.Keys(d.arrivals))
	withCredentials = slices.DeleteFunc(slices.Clone(all), func(kind string) bool { return !d.arrivals[kind] })
	clear(d.arrivals)
	return all, withCredentials
}

func needsPassword(w http.ResponseWriter, r *http.Request, registry http.Handler) {
	if _, _, ok := r.BasicAuth(); !ok {
		answerWith(http.StatusUnauthorized, "WWW-Authenticate", `Basic realm="test"`)(w, r, nil)
		return
	}
	registry.ServeHTTP(w, r)
}

// loginFor returns the variable that gives a client a password for a registry.
func loginFor(t *testing.T, registry, password string) string {
	dir, login := t.TempDir(), base64.StdEncoding.EncodeToString([]byte("ci:"+password))
	require.NoError(t, os.WriteFile(dir+"/config.json", fmt.Appendf(nil, `{"auths":{%q:{"auth":%q}}}`, registry, login), 0o600))
	return "DOCKER_CONFIG=" + dir
}

func TestCredentialsGoOnlyWhereStockSendsThem(t *testing.T) {
	t.Parallel()
	overTLS := func(attributes string) string { return strings.Replace(attributes, "http://", "https://", 1) }
	// Each returns the attributes of a cache, without its name.
	cases := map[string]func(s *scene) (*detour, string){
		"registry": func(s *scene) (*detour, string) {
			d := s.startDetour(s.registry.Address, needsPassword)
			return d, "type=registry,ref=" + d.address + "/"
		},
		"s3": func(s *scene) (*detour, string) {
			b := s.startBucket()
			d := s.startDetour(b.Address, noFault)
			return d, overTLS(b.at(d.address).attributes) + ",name="
		},
		"azblob": func(s *scene) (*detour, string) {
			a := s.startAzblob()
			d := s.startDetour(a.direct, noFault)
			a.Address = d.address
			return d, overTLS(a.Attributes()) + ",name="
		},
		"gha": func(s *scene) (*detour, string) {
			d := s.startDetour(s.startGitHub().service, noFault)
			return d, overTLS(harness.GitHubAttributes(d.address, harness.GitHubMain)) + ",scope="
		},
	}
	// A local cache has no credentials, and version 1 of gha is stock's own code.
	require.ElementsMatch(t, slices.Collect(maps.Keys(backends)), append(slices.Collect(maps.Keys(cases)), "local", "gha v1"))
	for name, startCache := range cases {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			d, attributes := startCache(s)
			build := func(program harness.Program, rest string, flags ...string) harness.Build {
				config := fmt.Sprintf("[registry.%q]\nhttp = false", d.address)
				env := []string{"SSL_CERT_FILE=" + d.certificate}
				if d.isBroken.Load() {
					env = append(env, "LAZYLAYER_TEST_PATIENCE=4s")
				}
				daemon := start(t, harness.DaemonOptions{Program: program, Config: config, Env: env})
				daemon.Env = append(daemon.Env, loginFor(t, d.address, password))
				build := s.buildAndStop(daemon, s.dockerfile(rest), flags...)
				if program == harness.Lazylayerd {
					assert.NotRegexp(t, `s3cr3t|sig=|eyJ\w+\.eyJ|`+harness.S3Secret+"|"+harness.AzureKey, daemon.Log()+build.Progress)
				}
				return build
			}
			stocks, ours := testCache{from: attributes + "stock", to: attributes + "stock"}, testCache{from: attributes + "ours", to: attributes + "ours"}
			stamp := stampOf(t, build(harness.Buildkitd, "", stocks.flags(usersFlags)...))
			require.True(t, build(harness.Buildkitd, printStamp, stocks.importFlags()...).Printed(stamp))
			_, allowed := d.take()

			stamp = stampOf(t, build(harness.Lazylayerd, "", ours.flags(chunked)...))
			requireLazyHit(t, build(harness.Lazylayerd, printStamp, ours.importFlags()...), stamp)
			if name != "gha" { // its ranges go to the storage, with no token
				d.isBroken.Store(true)
				progress := build(harness.Lazylayerd, "", ours.flags(chunked+",ignore-error=true")...).Progress
				require.Contains(t, progress, "its layers cannot be used")
				require.Equal(t, name == "registry", strings.Contains(progress, "ERROR: writing"), progress)
			}
			arrived, sent := d.take()
			require.Subset(t, arrived, []string{"a redirect to plain HTTP", "a redirect to another port"})
			require.Equal(t, name == "registry", slices.Contains(arrived, "an upload to plain HTTP"))
			if name == "s3" { // Amazon's SDK follows these redirects, as it does for stock's whole blobs
				sent = slices.DeleteFunc(sent, func(kind string) bool { return strings.HasPrefix(kind, "a range") })
			}
			require.Empty(t, slices.DeleteFunc(sent, func(kind string) bool { return slices.Contains(allowed, kind) }))
		})
	}
}

func TestAnInsecureRegistryGetsOnlyThePasswordsOfBuildsThatCallItInsecure(t *testing.T) {
	s := newScene(t)
	var passwords sync.Map
	front := s.faultyFront(firstOf(needsPassword, func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		_, sent, _ := r.BasicAuth()
		passwords.Store(sent, true)
		registry.ServeHTTP(w, r)
	}))
	stamp := s.fill(s.ours(), chunked)
	daemon := s.ours()
	daemon.Env = append(daemon.Env, loginFor(t, front, "first"))
	requireLazyHit(t, s.build(daemon, printStamp, harness.ImportFlags(front+"/cache,registry.insecure=true")...), stamp)
	daemon.Env = append(daemon.Env, loginFor(t, front, "second"))
	require.True(t, s.build(daemon, readBig).Printed("24000000"))
	for password, want := range map[string]bool{"first": true, "second": false} {
		_, isSent := passwords.Load(password)
		require.Equal(t, want, isSent, password)
	}
}
