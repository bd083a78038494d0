package fetch

import (
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"
)

func sourceAt(t *testing.T, open func(docker.RegistryHosts, reference.Named, digest.Digest) Source, host string) Source {
	name, err := reference.ParseNormalizedNamed(host + "/app")
	require.NoError(t, err)
	return open(func(string) ([]docker.RegistryHost, error) {
		return []docker.RegistryHost{{Host: host, Scheme: "http", Path: "/v2", Capabilities: docker.HostCapabilityPull, Header: http.Header{"Authorization": {"secret"}}}}, nil
	}, name, digest.FromBytes(blobBytes))
}

func requireRanges(t *testing.T, source Source, count int) {
	t.Helper()
	for i := range count {
		got := make([]byte, 10)
		_, err := ReaderAt(t.Context(), source).ReadAt(got, int64(1+i))
		require.NoError(t, err)
		require.Equal(t, blobBytes[1+i:11+i], got)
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
	source := sourceAt(t, NewClient(1).Registry, registry)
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
	requireRanges(t, sourceAt(t, NewClient(1).Registry, registry), 10)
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
	source := sourceAt(t, NewClient(1).StrictRegistry, registry)
	for range 2 {
		require.ErrorIs(t, Probe(t.Context(), source, 100), ErrThrottled)
	}
	require.EqualValues(t, throttleLimit, requests.Load())
	whole, err := source.ReadRange(t.Context(), 0, int64(len(blobBytes)))
	require.NoError(t, err)
	defer whole.Close()
	got, err := io.ReadAll(whole)
	require.NoError(t, err)
	require.Equal(t, blobBytes, got)
}
