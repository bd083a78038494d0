package fetch_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
)

// Read a part of a blob in a registry.
func ExampleClient_Registry() {
	const blob = "only a part of this is sent"
	registry := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Println("asked for", r.Header.Get("Range"))
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(blob))
	}))
	defer registry.Close()

	repository, err := reference.ParseNormalizedNamed(registry.Listener.Addr().String() + "/app")
	if err != nil {
		log.Panic(err)
	}
	hosts := docker.ConfigureDefaultRegistries(docker.WithPlainHTTP(docker.MatchLocalhost))
	source := fetch.NewClient(fetch.DefaultConcurrency).Registry(hosts, repository, digest.FromString(blob))

	part := make([]byte, 6)
	if _, err := fetch.ReaderAt(context.Background(), source).ReadAt(part, 5); err != nil {
		log.Panic(err)
	}
	fmt.Printf("%s\n", part)
	// Output:
	// asked for bytes=5-10
	// a part
}

// loggedSource prints each range that it is asked for.
type loggedSource struct{ fetch.Source }

func (s loggedSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	fmt.Printf("asked for %d bytes from %d\n", length, offset)
	return s.Source.ReadRange(ctx, offset, length)
}

// Thousands of small reads cost one request.
func ExampleBuffered() {
	const size = 10 << 20
	source := loggedSource{fetch.File(strings.NewReader(strings.Repeat("x", size)))}
	blob := fetch.NewBuffered(context.Background(), source, size)
	defer blob.Close()

	reads, piece := 0, make([]byte, 512)
	for offset := int64(0); offset < size; offset += int64(len(piece)) {
		if _, err := blob.ReadAt(piece, offset); err != nil {
			log.Panic(err)
		}
		reads++
	}
	fmt.Println(reads, "reads")
	// Output:
	// asked for 10485760 bytes from 0
	// 20480 reads
}
