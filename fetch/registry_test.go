package fetch

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var (
	blobBytes   = harness.Content(1, 300_000)
	quickPolicy = retryPolicy{attempts: 4, firstBackoff: time.Millisecond, stall: 2 * time.Second, patience: 30 * time.Second}
)

func serveBlob(w http.ResponseWriter, r *http.Request) {
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(blobBytes))
}

// server counts requests, and gives each handler its request's number, from 1.
func server(t *testing.T, handle func(n int32, w http.ResponseWriter, r *http.Request)) (host string, requests *atomic.Int32) {
	requests = new(atomic.Int32)
	s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handle(requests.Add(1), w, r) }))
	t.Cleanup(s.Close)
	return s.Listener.Addr().String(), requests
}

// readFrom reads one range from the last host, with those before it as mirrors.
func readFrom(t *testing.T, hosts ...string) error {
	t.Helper()
	authorizer := docker.NewDockerAuthorizer(docker.WithAuthCreds(func(string) (string, string, error) { return "user", "password", nil }))
	configured := func(string) (all []docker.RegistryHost, err error) {
		for _, host := range hosts {
			all = append(all, docker.RegistryHost{Host: host, Scheme: "http", Path: "/v2", Capabilities: docker.HostCapabilityPull, Authorizer: authorizer})
		}
		return all, nil
	}
	name, err := reference.ParseNormalizedNamed(hosts[len(hosts)-1] + "/team/app")
	require.NoError(t, err)
	source := retrySource{registrySource{client: NewClient(1), hosts: configured, repository: name, blob: digest.FromBytes(blobBytes)}, quickPolicy}
	body, err := source.ReadRange(t.Context(), 100_000, 150_000)
	require.NoError(t, err)
	defer body.Close()
	got, err := io.ReadAll(body)
	require.True(t, bytes.HasPrefix(blobBytes[100_000:250_000], got), "wrong bytes")
	if err == nil {
		require.Len(t, got, 150_000)
	}
	return err
}

// cutWriter ends the connection after some of the body.
type cutWriter struct {
	http.ResponseWriter
	then func()
}

func (w cutWriter) Write(p []byte) (int, error) {
	_, _ = w.ResponseWriter.Write(p[:min(len(p), 20_000)])
	w.ResponseWriter.(http.Flusher).Flush()
	w.then()
	panic(http.ErrAbortHandler)
}

func TestPassingFaultsAreRetried(t *testing.T) {
	for name, fault := range map[string]http.HandlerFunc{
		"503":       func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) },
		"429":       func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTooManyRequests) },
		"reset":     func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"no answer": func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
		"stalled body": func(w http.ResponseWriter, r *http.Request) {
			serveBlob(cutWriter{w, func() { <-r.Context().Done() }}, r)
		},
		"a later range": func(w http.ResponseWriter, r *http.Request) {
			r.Header.Set("Range", "bytes=100001-")
			serveBlob(w, r)
		},
		"a shorter range": func(w http.ResponseWriter, r *http.Request) {
			r.Header.Set("Range", "bytes=100000-100099")
			serveBlob(w, r)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			host, requests := server(t, func(n int32, w http.ResponseWriter, r *http.Request) {
				if n == 1 {
					fault(w, r)
				} else {
					serveBlob(w, r)
				}
			})
			require.NoError(t, readFrom(t, host))
			require.EqualValues(t, 2, requests.Load())
		})
	}
}

func TestProgressRenewsTheRetries(t *testing.T) {
	host, requests := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) { serveBlob(cutWriter{w, func() {}}, r) })
	require.NoError(t, readFrom(t, host))
	require.Greater(t, int(requests.Load()), quickPolicy.attempts)
}

func TestIgnoredRangeStillGivesTheRightBytes(t *testing.T) {
	host, _ := server(t, func(_ int32, w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(blobBytes) })
	require.NoError(t, readFrom(t, host))
}

func TestLastingFaultsEndWithTheirCause(t *testing.T) {
	for _, c := range []struct {
		want     string
		requests int
		handler  http.HandlerFunc
	}{
		{`404 Not Found: "blob unknown\x1b"`, 1, func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, `{"errors":[{"message":"blob unknown\u001b"}]}`, http.StatusNotFound)
		}},
		{"500 Internal Server Error (attempt 4, giving up)", 4, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) }},
		{"no data for 2s", 4, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }},
		{"429 Too Many Requests", 1, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "3600")
			w.WriteHeader(http.StatusTooManyRequests)
		}},
	} {
		t.Run(c.want, func(t *testing.T) {
			t.Parallel()
			host, requests := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) { c.handler(w, r) })
			err := readFrom(t, host)
			require.ErrorContains(t, err, c.want)
			require.ErrorContains(t, err, host)
			require.EqualValues(t, c.requests, requests.Load())
		})
	}
}

func TestMirrorIsTriedFirst(t *testing.T) {
	var asked atomic.Value
	mirror, _ := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) {
		asked.Store(r.URL.Query().Get("ns"))
		http.NotFound(w, r)
	})
	upstream, _ := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) { serveBlob(w, r) })
	require.NoError(t, readFrom(t, mirror, upstream))
	require.Equal(t, upstream, asked.Load())
}

func TestTokenIsUsedForTheRegistryAlone(t *testing.T) {
	var leaked atomic.Bool
	storage, _ := server(t, func(n int32, w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "" {
			leaked.Store(true)
		}
		if n == 1 {
			w.WriteHeader(http.StatusForbidden) // the signature has expired
			return
		}
		serveBlob(w, r)
	})
	tokens, _ := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) {
		if r.FormValue("password") == "password" && strings.Contains(r.FormValue("scope"), "repository:team/app:pull") {
			_, _ = io.WriteString(w, `{"access_token":"granted"}`)
		}
	})
	registry, _ := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer granted" {
			w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="http://%s",service="test"`, tokens))
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		http.Redirect(w, r, "http://"+storage+"/blob?signature=secret", http.StatusTemporaryRedirect)
	})
	require.NoError(t, readFrom(t, registry))
	require.False(t, leaked.Load())
}

func TestSignedURLStaysOutOfErrors(t *testing.T) {
	storage, _ := server(t, func(int32, http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	for _, location := range []string{"http://" + storage + "/blob?signature=secret", "http://" + storage + "/%zz?signature=secret"} {
		registry, _ := server(t, func(_ int32, w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", location)
			w.WriteHeader(http.StatusTemporaryRedirect)
		})
		err := readFrom(t, registry)
		require.Error(t, err)
		require.NotContains(t, err.Error(), "secret")
	}
}

func TestARefusalThatNoTokenMendsEndsSoon(t *testing.T) {
	tokens, _ := server(t, func(_ int32, w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"access_token":"useless"}`)
	})
	for _, refusal := range []int{http.StatusUnauthorized, http.StatusForbidden} {
		registry, requests := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) {
			w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="http://%s",service="test"`, tokens))
			if r.Header.Get("Authorization") == "" {
				w.WriteHeader(http.StatusUnauthorized)
			} else {
				w.WriteHeader(refusal)
			}
		})
		require.ErrorContains(t, readFrom(t, registry), http.StatusText(refusal))
		require.LessOrEqual(t, int(requests.Load()), 2*maxChallenges)
	}
}

func TestABlobThatIsTooShortIsNotAskedForAgain(t *testing.T) {
	host, requests := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(blobBytes[:1000]))
	})
	require.ErrorContains(t, readFrom(t, host), "the blob has only 1000 bytes there")
	require.EqualValues(t, 2, requests.Load())
}
