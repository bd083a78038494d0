package ranges

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func requireRanges(t *testing.T, blob Blob, count int) {
	t.Helper()
	for i := range count {
		require.NoError(t, readRange(t.Context(), t, blob, int64(1+i), 10))
	}
}

func TestASignedURLIsUsedUntilItIsRefused(t *testing.T) {
	var epoch atomic.Int32
	storage, reads := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) {
		if r.URL.RawQuery != fmt.Sprint(epoch.Load()) || r.Header.Get("Authorization") != "" {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		serveBlob(w, r)
	})
	registry, redirects := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, fmt.Sprint("http://", storage, "/?", epoch.Load()), http.StatusTemporaryRedirect)
	})
	source := blobAt(t, quickClient(), registry)
	requireRanges(t, source, 10)
	epoch.Add(1)
	requireRanges(t, source, 10)
	require.Equal(t, []int32{2, 21}, []int32{redirects.Load(), reads.Load()})
}

func TestAURLForOneRequestIsTriedAgainOnlyOnce(t *testing.T) {
	var spent sync.Map
	storage, reads := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) {
		if _, again := spent.LoadOrStore(r.URL.RawQuery, true); again {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		serveBlob(w, r)
	})
	registry, redirects := server(t, func(n int32, w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, fmt.Sprint("http://", storage, "/?", n), http.StatusTemporaryRedirect)
	})
	requireRanges(t, blobAt(t, quickClient(), registry), 10)
	require.Equal(t, []int32{10, 11}, []int32{redirects.Load(), reads.Load()})
}

func TestAThrottledBlobIsAskedForOnlyWhole(t *testing.T) {
	registry, requests := server(t, func(n int32, w http.ResponseWriter, r *http.Request) {
		if n <= throttleLimit {
			w.WriteHeader(http.StatusTooManyRequests)
			return
		}
		serveBlob(w, r)
	})
	blob := blobAt(t, quickClient(), registry)
	blob.IsStrict = true
	for range 2 {
		require.ErrorIs(t, readRange(t.Context(), t, blob, 99, 1), ErrThrottled)
	}
	require.EqualValues(t, throttleLimit, requests.Load())
	require.ErrorIs(t, readRange(t.Context(), t, blob, 0, 10), ErrThrottled)
	blob.IsStrict = false
	require.NoError(t, readRange(t.Context(), t, blob, 0, int64(len(blobBytes))))
}

func TestATargetThatFailsInAnyWayIsDropped(t *testing.T) {
	for name, fault := range map[string]http.HandlerFunc{
		"503":        func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) },
		"stallError": func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
	} {
		t.Run(name, func(t *testing.T) {
			first, _ := server(t, func(n int32, w http.ResponseWriter, r *http.Request) {
				if n == 1 {
					serveBlob(w, r)
				} else {
					fault(w, r)
				}
			})
			second, _ := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) { serveBlob(w, r) })
			registry, redirects := server(t, func(n int32, w http.ResponseWriter, r *http.Request) {
				http.Redirect(w, r, "http://"+[]string{first, second}[min(n-1, 1)], http.StatusFound)
			})
			requireRanges(t, blobAt(t, quickClient(), registry), 5)
			require.EqualValues(t, 2, redirects.Load())
		})
	}
}

func TestAMirrorThatHasFailedIsAskedOnlyWhenTheRegistryFailsToo(t *testing.T) {
	for name, fault := range map[string]http.HandlerFunc{
		"404":        http.NotFound,
		"503":        func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) },
		"stallError": func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
	} {
		t.Run(name, func(t *testing.T) {
			var isSwapped atomic.Bool
			host := func(failsIf bool) (string, *atomic.Int32) {
				return server(t, func(_ int32, w http.ResponseWriter, r *http.Request) {
					if isSwapped.Load() == failsIf {
						fault(w, r)
					} else {
						serveBlob(w, r)
					}
				})
			}
			mirror, atMirror := host(false)
			registry, atRegistry := host(true)
			blob := blobAt(t, quickClient(), mirror, registry)
			requireRanges(t, blob, 5)
			require.Equal(t, []int32{1, 5}, []int32{atMirror.Load(), atRegistry.Load()})
			isSwapped.Store(true)
			requireRanges(t, blob, 5)
			require.Equal(t, []int32{6, 6}, []int32{atMirror.Load(), atRegistry.Load()})
		})
	}
}

func TestASilentHostIsAskedLastForOtherBlobsToo(t *testing.T) {
	mirror, requests := server(t, func(_ int32, _ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	registry, _ := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) { serveBlob(w, r) })
	blob := blobAt(t, quickClient(), mirror, registry)
	requireRanges(t, blob, 1)
	blob.Digest = digest.FromString("another")
	requireRanges(t, blob, 1)
	require.EqualValues(t, 1, requests.Load())
}

func TestTheFirstUnansweredRequestStaysOpen(t *testing.T) {
	third := make(chan struct{})
	host, _ := server(t, func(n int32, w http.ResponseWriter, r *http.Request) {
		switch n {
		case 1:
			<-third
			serveBlob(w, r)
			return
		case 3:
			close(third)
		}
		<-r.Context().Done()
	})
	var waits, over atomic.Int32
	blob := blobAt(t, quickClient(), host)
	blob.Waiting = func(_ context.Context, wait Wait) func() {
		assert.Equal(t, Wait{"registry " + host, "it has not answered"}, wait)
		waits.Add(1)
		return func() { over.Add(1) }
	}
	requireRanges(t, blob, 1)
	require.Equal(t, waits.Load(), over.Load())
}

func TestAWholeBlobIsAskedForPlainlyAndMayBeSlowToBegin(t *testing.T) {
	host, requests := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) {
		assert.Empty(t, r.Header.Get("Range"))
		time.Sleep(2500 * time.Millisecond)
		serveBlob(w, r)
	})
	var waited atomic.Bool
	blob := blobAt(t, quickClient(), host)
	blob.WholeSize, blob.Waiting = int64(len(blobBytes)), func(context.Context, Wait) func() { return func() { waited.Store(true) } }
	require.NoError(t, readRange(t.Context(), t, blob, 0, blob.WholeSize))
	require.EqualValues(t, 1, requests.Load())
	require.True(t, waited.Load())
}

func TestSparesAreAskedOnlyAfterAFailure(t *testing.T) {
	registry, _ := server(t, func(n int32, w http.ResponseWriter, r *http.Request) {
		if n == 1 {
			serveBlob(w, r)
		} else {
			http.NotFound(w, r)
		}
	})
	spare, requests := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) { serveBlob(w, r) })
	blob := blobAt(t, quickClient(), registry)
	own, spares := blob.Routes(t.Context(), false), blobAt(t, blob.Client, spare).Routes(t.Context(), false)
	blob.Routes = func(_ context.Context, withSpares bool) []Route {
		if withSpares {
			return slices.Concat(own, spares)
		}
		return own
	}
	requireRanges(t, blob, 2)
	require.EqualValues(t, 1, requests.Load())
}

func TestTheLastTryIsAtTheEndOfThePatience(t *testing.T) {
	const patience = time.Second
	began := time.Now()
	registry, _ := server(t, func(_ int32, w http.ResponseWriter, r *http.Request) {
		if time.Since(began) < patience {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		serveBlob(w, r)
	})
	require.NoError(t, readRange(t.Context(), t, blobAt(t, NewClient(Options{Patience: patience}), registry), 1, 10))
}
