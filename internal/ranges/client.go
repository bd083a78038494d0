// Package ranges reads ranges of a blob over any number of routes: mirrors, registries, buckets or clients. It
// fails over to another route when one fails, retries after temporary faults, and gives priority to the reads
// that a process is waiting for.
//
// It does not verify what it reads.
package ranges

import (
	"cmp"
	"context"
	"io"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/version"
	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/opencontainers/go-digest"
)

const (
	// DefaultConcurrency is the default number of concurrent range requests to one registry.
	DefaultConcurrency = 16
	// DefaultPatience is how long a read keeps retrying without receiving a byte.
	DefaultPatience = 2 * time.Minute

	defaultStall = 10 * time.Second
	// stallMemory is how long a host is tried last after it has failed to answer.
	stallMemory = 5 * time.Minute
	maxBlobs    = 4096
	maxHosts    = 256
)

// Brief returns a shorter patience, for a caller that has an alternative to waiting out an outage.
func Brief(patience time.Duration) time.Duration { return patience / 8 }

// Options configures a Client. Every field has a default.
type Options struct {
	// Concurrency limits the concurrent range requests to each registry.
	Concurrency int
	Patience    time.Duration
	// Stall is how long a request may go without receiving data before it counts as failed.
	Stall     time.Duration
	UserAgent string
}

// Client remembers how each route has responded to earlier requests. It is safe for concurrent use.
type Client struct {
	Options

	mu     sync.Mutex
	slots  map[string]*slots                                     // by registry
	blobs  *simplelru.LRU[digest.Digest, map[string]*routeState] // by the route's ID
	silent *simplelru.LRU[string, time.Time]                     // by host
}

// NewClient returns a Client. It makes no request.
func NewClient(options Options) *Client {
	c := &Client{slots: map[string]*slots{}, Options: Options{
		Concurrency: max(cmp.Or(options.Concurrency, DefaultConcurrency), 1), Patience: cmp.Or(options.Patience, DefaultPatience),
		Stall: cmp.Or(options.Stall, defaultStall), UserAgent: cmp.Or(options.UserAgent, "containerd/"+version.Version),
	}}
	c.blobs, _ = simplelru.NewLRU[digest.Digest, map[string]*routeState](maxBlobs, nil) // the sizes are positive
	c.silent, _ = simplelru.NewLRU[string, time.Time](maxHosts, nil)
	return c
}

// Route is one way to fetch a blob.
type Route struct {
	// Host names the server in messages such as "waiting for …".
	Host string
	// ID distinguishes the route from the blob's other routes.
	ID string
	// Name, if not empty, is the prefix of the route's errors.
	Name string
	// Open makes one attempt. An error is retried unless it is a [Refusal] or has an HTTP status that is permanent.
	Open func(context.Context, Request) (io.ReadCloser, error)
	// Served, if not nil, is called when an attempt has received bytes.
	Served func()

	slots *slots
}

// Request is the range that one attempt asks for.
type Request struct {
	Offset, Length int64
	isWhole        bool
	mayAskForWhole bool
}

// Blob is a source of one blob's ranges.
type Blob struct {
	Client *Client
	Digest digest.Digest
	// Routes returns the blob's routes, the preferred one first. It is called again for every round of
	// attempts, with withSpares set once the first round has failed.
	Routes func(ctx context.Context, withSpares bool) []Route
	// Patience, if not zero, overrides the client's Patience.
	Patience time.Duration
	// WholeSize, if not zero, is the blob's size, and makes a read of the whole blob a plain download. Such a
	// read waits longer for its first byte, because a proxy may fetch the whole blob before it answers.
	WholeSize int64
	// IsStrict is for a caller that can download the whole blob instead. A range may then fail with
	// [ErrNoRanges] or [ErrThrottled] before its first byte.
	IsStrict bool
	// Waiting, if not nil, is called when a read has received no byte for a while.
	Waiting func(ctx context.Context, wait Wait) (over func())
}

// ReadRange returns a reader for the range. No request is made until the first Read.
func (b Blob) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	b.Patience = cmp.Or(b.Patience, b.Client.Patience)
	return &reader{Blob: b, ctx: ctx, start: offset, offset: offset, end: offset + length}, nil
}

// Forget drops what is known about a blob's routes, including their signed URLs.
func (c *Client) Forget(blob digest.Digest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.blobs.Remove(blob)
}

func (c *Client) slotsOf(registry string) *slots {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.slots[registry] == nil {
		c.slots[registry] = &slots{limit: c.Concurrency}
	}
	return c.slots[registry]
}

func (c *Client) stateOf(blob digest.Digest, route string) *routeState {
	c.mu.Lock()
	defer c.mu.Unlock()
	states, ok := c.blobs.Get(blob)
	if !ok {
		states = map[string]*routeState{}
		c.blobs.Add(blob, states)
	}
	if states[route] == nil {
		states[route] = &routeState{}
	}
	return states[route]
}

func (c *Client) noteStall(host string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.silent.Add(host, time.Now())
}

// lastFailure returns when the route last failed or its host last timed out, or zero if neither is remembered.
func (c *Client) lastFailure(blob digest.Digest, route Route) time.Time {
	failed := c.stateOf(blob, route.ID).lastFailure()
	c.mu.Lock()
	defer c.mu.Unlock()
	if silent, _ := c.silent.Peek(route.Host); time.Since(silent) < stallMemory && silent.After(failed) {
		return silent
	}
	return failed
}

func (c *Client) noteSuccess(blob digest.Digest, route Route) {
	c.stateOf(blob, route.ID).noteSuccess()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.silent.Remove(route.Host)
}
