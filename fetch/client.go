package fetch

import (
	"context"
	"errors"
	"io"
	"sync"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/semaphore"
)

// DefaultConcurrency is how many ranges one registry is asked for at a time.
const DefaultConcurrency = 16

// These errors of a [Client.StrictRegistry] say that the blob is better downloaded whole.
var (
	ErrNoRanges  = errors.New("it does not serve ranges")
	ErrThrottled = errors.New("it keeps answering ranges with 429 Too Many Requests")
)

// Client spares registries: it limits the requests under way at each, and remembers
// where a blob redirects to. It is safe for concurrent use.
type Client struct {
	concurrency int64

	mu     sync.Mutex
	slots  map[string]*semaphore.Weighted
	routes *simplelru.LRU[string, *route] // by the blob's URL
}

// NewClient allows concurrency open ranges per registry. Further ones wait for a Close.
func NewClient(concurrency int) *Client {
	const maxRoutes = 4096
	routes, _ := simplelru.NewLRU[string, *route](maxRoutes, nil) // the size is positive
	return &Client{concurrency: int64(max(concurrency, 1)), slots: map[string]*semaphore.Weighted{}, routes: routes}
}

// Registry returns a Source for a blob in a repository. Mirrors, TLS and
// credentials are those of hosts. A request that breaks off, stalls or is
// throttled is resumed, until about half a minute has passed without a byte.
func (c *Client) Registry(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest) Source {
	return limitedSource{registrySource{client: c, hosts: hosts, repository: repository, blob: blob}, false}
}

// StrictRegistry is [Client.Registry] for a caller that can download the blob instead. The first
// read of a range that is not at the blob's start may fail with [ErrNoRanges] or [ErrThrottled].
func (c *Client) StrictRegistry(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest) Source {
	return limitedSource{registrySource{client: c, hosts: hosts, repository: repository, blob: blob}, true}
}

type limitedSource struct {
	registrySource
	isStrict bool
}

// ReadRange keeps its slot between attempts, so that a throttled registry gets no more.
func (s limitedSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	slots := s.client.slotsOf(reference.Domain(s.repository))
	if err := slots.Acquire(ctx, 1); err != nil {
		return nil, context.Cause(ctx)
	}
	if s.isStrict {
		s.givesUpAt = offset // a range that has begun is resumed by any means
	}
	body := retrySource{s.registrySource, defaultRetryPolicy}.open(ctx, offset, length)
	return limitedBody{body, sync.OnceFunc(func() { slots.Release(1) })}, nil
}

type limitedBody struct {
	io.ReadCloser
	release func()
}

func (b limitedBody) Close() error {
	defer b.release()
	return b.ReadCloser.Close()
}

func (c *Client) slotsOf(domain string) *semaphore.Weighted {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.slots[domain] == nil {
		c.slots[domain] = semaphore.NewWeighted(c.concurrency)
	}
	return c.slots[domain]
}

func (c *Client) routeTo(blobURL string) *route {
	c.mu.Lock()
	defer c.mu.Unlock()
	known, ok := c.routes.Get(blobURL)
	if !ok {
		known = &route{}
		c.routes.Add(blobURL, known)
	}
	return known
}
