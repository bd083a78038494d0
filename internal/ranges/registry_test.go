package ranges

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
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

var blobBytes = harness.Content(1, 300_000)

func quickClient() *Client { return NewClient(Options{Stall: time.Second, Patience: 30 * time.Second}) }

func serveBlob(w http.ResponseWriter, r *http.Request) {
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(blobBytes))
}

// server starts a server that counts requests, and passes each request's number, starting at 1, to handle.
func server(t *testing.T, handle func(n int32, w http.ResponseWriter, r *http.Request)) (host string, requests *atomic.Int32) {
	requests = new(atomic.Int32)
	s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handle(requests.Add(1), w, r) }))
	t.Cleanup(s.Close)
	return s.Listener.Addr().String(), requests
}

// blobAt returns a blob whose registry is the last host, with the earlier hosts as mirrors. It has a password for each.
func blobAt(t *testing.T, client *Client, hosts ...string) Blob {
	authorizer := Renewing(func() docker.Authorizer {
		return docker.NewDockerAuthorizer(docker.WithAuthCreds(func(string) (string, string, error) { return "user", "password", nil }))
	})
	configured := func(string) (all []docker.RegistryHost, err error) {
		for _, host := range hosts {
			all = append(all, docker.RegistryHost{Host: host, Scheme: "http", Path: "/v2", Capabilities: docker.HostCapabilityPull, Authorizer: authorizer})
		}
		return all, nil
	}
	name, err := reference.ParseNormalizedNamed(hosts[len(hosts)-1] + "/team/app")
	require.NoError(t, err)
	registry := Registry{Hosts: configured, Repository: name, Blob: digest.FromBytes(blobBytes)}
	return Blob{Client: client, Digest: registry.Blob, Routes: func(context.Context, bool) []Route { return client.RegistryRoutes(registry) }}
}

// readRange reads a range, and fails the test if any byte is wrong.
func readRange(ctx context.Context, t *testing.T, blob Blob, offset, length int64) error {
	t.Helper()
	body, err := blob.ReadRange(ctx, offset, length)
	require.NoError(t, err)
	defer body.Close()
	got, err := io.ReadAll(body)
	require.True(t, bytes.HasPrefix(blobBytes[offset:offset+length], got), "wrong bytes")
	if err == nil {
		require.Len(t, got, int(length))
	}
	return err
}

func readFrom(t *testing.T, hosts ...string) error {
	t.Helper()
	return readRange(t.Context(), t, blobAt(t, quickClient(), hosts...), 100_000, 150_000)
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
	require.Greater(t, int(requests.Load()), 6)
}

func TestIgnoredRangeStillGivesTheRightBytes(t *testing.T) {
	host, _ := server(t, func(_ int32, w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(blobBytes) })
	require.NoError(t, readFrom(t, host))
}

func TestLastingFaultsEndWithTheirCause(t *testing.T) {
	for _, c := range []struct {
		want      string
		requests  int // zero for as many as the patience allows
		isRefusal bool
		handler   http.HandlerFunc
	}{
		{`404 Not Found: "blob unknown\x1b"`, 1, true, func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, `{"errors":[{"message":"blob unknown\u001b"}]}`, http.StatusNotFound)
		}},
		{"500 Internal Server Error (giving up after", 0, false, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) }},
		{"no data for 1s", 0, false, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }},
		{"429 Too Many Requests", 1, false, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "3600")
			w.WriteHeader(http.StatusTooManyRequests)
		}},
		{`got Content-Range "bytes 100001-`, maxBadAnswers, true, func(w http.ResponseWriter, r *http.Request) {
			r.Header.Set("Range", "bytes=100001-")
			serveBlob(w, r)
		}},
	} {
		t.Run(c.want, func(t *testing.T) {
			t.Parallel()
			host, requests := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) { c.handler(w, r) })
			err := readRange(t.Context(), t, blobAt(t, NewClient(Options{Stall: time.Second, Patience: 2500 * time.Millisecond}), host), 100_000, 150_000)
			require.ErrorContains(t, err, c.want)
			require.ErrorContains(t, err, host)
			require.Equal(t, c.isRefusal, IsRefusal(err))
			if c.requests == 0 {
				require.Greater(t, int(requests.Load()), 1)
			} else {
				require.EqualValues(t, c.requests, requests.Load())
			}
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
		err := readRange(t.Context(), t, blobAt(t, NewClient(Options{Patience: time.Second}), registry), 1, 10)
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

func TestATokenServersRefusalIsFinalAndItsOutageIsNot(t *testing.T) {
	for status, isRefusal := range map[int]bool{http.StatusForbidden: true, http.StatusServiceUnavailable: false} {
		tokens, _ := server(t, func(n int32, w http.ResponseWriter, _ *http.Request) {
			if n == 1 {
				w.WriteHeader(status)
			}
			_, _ = io.WriteString(w, `{"access_token":"granted"}`)
		})
		registry, _ := server(t, needsToken(tokens, serveBlob))
		err := readFrom(t, registry)
		require.Equal(t, isRefusal, IsRefusal(err), err)
		require.Equal(t, isRefusal, err != nil, err)
	}
}

func needsToken(tokens string, next http.HandlerFunc) func(int32, http.ResponseWriter, *http.Request) {
	return func(_ int32, w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") == "Bearer granted" {
			next(w, r)
			return
		}
		w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="http://%s",service="test"`, tokens))
		w.WriteHeader(http.StatusUnauthorized)
	}
}

func TestACertificateThatIsNotTrustedIsARefusal(t *testing.T) {
	s := httptest.NewUnstartedServer(http.HandlerFunc(serveBlob))
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.StartTLS()
	defer s.Close()
	registry, _ := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, s.URL, http.StatusFound) })
	require.True(t, IsRefusal(readFrom(t, registry)))
}
