// Package ranges reads ranges of a blob over any number of routes: mirrors, registries, buckets
// or clients. It goes on to another route when one fails, waits out faults that pass, and
// lets the reads that a process waits for go first.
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
	// DefaultConcurrency is how many ranges one registry is asked for at a time.
	DefaultConcurrency = 16
	// DefaultPatience is how long a read goes on trying without getting a byte.
	DefaultPatience = 2 * time.Minute

	defaultStall = 10 * time.Second
	// silenceMemory is how long a host that did not answer is asked last.
	silenceMemory = 5 * time.Minute
	maxBlobs      = 4096
	maxHosts      = 256
)

// Brief is the patience of a caller who has something better to do than wait out an outage.
func Brief(patience time.Duration) time.Duration { return patience / 8 }

// Options of a Client. Each has a default.
type Options struct {
	// Concurrency limits the ranges under way at each registry.
	Concurrency int
	Patience    time.Duration
	// Stall is the silence after which a request counts as lost.
	Stall     time.Duration
	UserAgent string
}

// Client remembers what routes have answered. It is safe for concurrent use.
type Client struct {
	Options

	mu     sync.Mutex
	slots  map[string]*slots                                     // by registry
	blobs  *simplelru.LRU[digest.Digest, map[string]*routeState] // by the route's ID
	silent *simplelru.LRU[string, time.Time]                     // by host
}

// NewClient makes no request.
func NewClient(options Options) *Client {
	c := &Client{slots: map[string]*slots{}, Options: Options{
		Concurrency: max(cmp.Or(options.Concurrency, DefaultConcurrency), 1), Patience: cmp.Or(options.Patience, DefaultPatience),
		Stall: cmp.Or(options.Stall, defaultStall), UserAgent: cmp.Or(options.UserAgent, "containerd/"+version.Version),
	}}
	c.blobs, _ = simplelru.NewLRU[digest.Digest, map[string]*routeState](maxBlobs, nil) // the sizes are positive
	c.silent, _ = simplelru.NewLRU[string, time.Time](maxHosts, nil)
	return c
}

// Route is one way to a blob.
type Route struct {
	// Host says who answers, as in "waiting for …".
	Host string
	// ID tells the route from the blob's others.
	ID string
	// Name, unless it is empty, starts its errors.
	Name string
	// Open makes one attempt. Its errors are taken to pass, unless they are a [Refusal] or have the status of one.
	Open func(context.Context, Request) (io.ReadCloser, error)
	// Served, unless it is nil, is called when an attempt has brought bytes.
	Served func()

	slots *slots
}

// Request is a range, as one attempt asks for it.
type Request struct {
	Offset, Length int64
	isWhole        bool
	mayGiveUp      bool
}

// Blob is a source of one blob's ranges.
type Blob struct {
	Client *Client
	Digest digest.Digest
	// Routes lists the preferred one first. It is asked again for every round of attempts,
	// and for spare routes too once the first round has failed.
	Routes func(ctx context.Context, withSpares bool) []Route
	// Patience takes the place of the client's, unless it is zero.
	Patience time.Duration
	// WholeSize, unless it is zero, makes a read of that many bytes a plain download. Its first
	// byte may be slow, since a proxy can fetch all of a blob before it answers.
	WholeSize int64
	// IsStrict is for a caller that can download the blob instead. A range
	// may then fail with [ErrNoRanges] or [ErrThrottled], before its first byte.
	IsStrict bool
	// Waiting, unless it is nil, is called when a read has had no byte for a while.
	Waiting func(ctx context.Context, wait Wait) (over func())
}

// ReadRange makes no request: the first Read does.
func (b Blob) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	b.Patience = cmp.Or(b.Patience, b.Client.Patience)
	return &reader{Blob: b, ctx: ctx, start: offset, offset: offset, end: offset + length}, nil
}

// Forget drops what is known of a blob's routes, and with that its signed URLs.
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

func (c *Client) noteSilence(host string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.silent.Add(host, time.Now())
}

// lastFailure is zero for a route of which nothing bad is known.
func (c *Client) lastFailure(blob digest.Digest, route Route) time.Time {
	failed := c.stateOf(blob, route.ID).lastFailure()
	c.mu.Lock()
	defer c.mu.Unlock()
	if silent, _ := c.silent.Peek(route.Host); time.Since(silent) < silenceMemory && silent.After(failed) {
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
