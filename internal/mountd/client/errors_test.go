package client

import (
	"bytes"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/harness"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	mountserver "github.com/lazylayer/lazylayer/internal/mountd/server"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// TestMain runs the FUSE server when the client re-executes this test binary.
func TestMain(m *testing.M) {
	if len(os.Args) == 4 && os.Args[1] == protocol.Command {
		if fault := os.Getenv(faultVariable); fault != "" {
			log.Fatal(serveWithFault(fault))
		}
		log.Fatal(mountserver.Serve(os.Args[2], os.Args[3], nil))
	}
	harness.MainWithMounts(m.Run)
}

// oneBlob is a registry with one layer. A test can change its responses.
type oneBlob struct {
	blobs.Standalone
	status  atomic.Int32
	damaged atomic.Bool
}

func start(t *testing.T) (*Client, *oneBlob, layer.Description) {
	var blob bytes.Buffer
	archive := harness.Tar(harness.File("file", 0o644, harness.Content(1, 2<<20)))
	ref, err := index.Write(&blob, bytes.NewReader(archive), 1)
	require.NoError(t, err)
	described, b := layer.Description{Blob: digest.FromBytes(blob.Bytes()), Index: ref, DiffID: digest.FromBytes(archive)}, &oneBlob{}

	registry := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		served := blob.Bytes()
		if b.damaged.Load() {
			served = make([]byte, len(served))
		}
		if status := b.status.Load(); status != 0 {
			w.WriteHeader(int(status))
		} else {
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(served))
		}
	}))
	t.Cleanup(registry.Close)
	name, err := reference.ParseNormalizedNamed(registry.Listener.Addr().String() + "/app")
	require.NoError(t, err)
	b.Standalone = blobs.NewStandalone(docker.ConfigureDefaultRegistries(docker.WithPlainHTTP(docker.MatchAllHosts)), ranges.Options{}, layer.NewTable(), t.TempDir())
	b.Add(ocispec.Descriptor{Digest: described.Blob, Size: ref.BlobSize}, name)

	c, err := Start(t.TempDir(), 0, layer.NewTable())
	require.NoError(t, err)
	c.ServeBlobs(b.Source, b.Download)
	t.Cleanup(func() { require.NoError(t, c.Close()) })
	return c, b, described
}

func requireFault(t *testing.T, got *layer.Error, fault layer.Fault, blob digest.Digest, httpStatus int) {
	t.Helper()
	require.NotNil(t, got)
	require.Equal(t, layer.Error{Fault: fault, Blob: blob, HTTPStatus: httpStatus, Err: got.Err}, *got)
}

func TestASourcesAnswerComesBackFromAnOpen(t *testing.T) {
	c, b, described := start(t)
	b.status.Store(http.StatusNotFound)
	for _, l := range []layer.Layer{described.Lazy(), described.Streamed()} {
		_, err := c.Open(t.Context(), layer.Chain{l})
		requireFault(t, layer.ErrorIn(err), layer.Unavailable, described.Blob, http.StatusNotFound)
	}
}

func TestAFailedReadIsReportedWithItsFault(t *testing.T) {
	for fault, c := range map[layer.Fault]struct {
		cause      func(*Client, *oneBlob)
		httpStatus int
	}{
		layer.Unavailable: {func(_ *Client, b *oneBlob) { b.status.Store(http.StatusForbidden) }, http.StatusForbidden},
		layer.Corrupt:     {func(_ *Client, b *oneBlob) { b.damaged.Store(true) }, 0},
		layer.ServerEnded: {func(c *Client, _ *oneBlob) { c.current.kill() }, 0},
	} {
		t.Run(string(fault), func(t *testing.T) {
			client, b, described := start(t)
			dir, began := filepath.Join(client.stateDir.Name(), "mounted"), time.Now()
			_, err := client.Mount(t.Context(), layer.Chain{described.Lazy()}, []string{dir})
			require.NoError(t, err)
			c.cause(client, b)
			// Read from a child process, because this process's Go poller would block on the mount.
			require.Error(t, exec.Command("cat", dir+"/file").Run())
			if fault == layer.ServerEnded {
				described.Blob = ""
			}
			requireFault(t, client.LatestSince(began), fault, described.Blob, c.httpStatus)
		})
	}
}
