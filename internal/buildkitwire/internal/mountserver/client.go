package mountserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/sockets"
)

// Client is the parent's handle on the child, which it starts again when needed.
type Client struct {
	Failures
	Guesses Watchers[Guess]
	// Warmer is the thread that reads expected files. It must be set before the
	// first mount, and live as long as this process.
	Warmer atomic.Uint32

	ledger    *ledger.Ledger
	stateDir  *os.File
	cacheSize int64
	server    *http.Server
	disproved *disproved
	closed    atomic.Bool
	lastLost  atomic.Pointer[process] // the last child that died with layers mounted

	mu       sync.Mutex
	current  *process
	accepted []Chain // the most recent first
}

// Start clears the dead mounts under stateDir and starts the child, without
// waiting for it. cacheSize is as for [fetch.OpenCache].
func Start(stateDir string, cacheSize int64, blobs Blobs, account *ledger.Ledger) (*Client, error) {
	// Layers hold set-ID programs, and files of every build: the mode is set even if it exists.
	if err := errors.Join(os.MkdirAll(stateDir, 0o700), os.Chmod(stateDir, 0o700)); err != nil {
		return nil, err
	}
	disproved, err := loadDisproved(stateDir)
	if err != nil {
		return nil, err
	}
	if err := detachAll(stateDir); err != nil {
		return nil, err
	}
	dir, err := os.Open(stateDir)
	if err != nil {
		return nil, err
	}
	listener, err := sockets.ListenIn(dir, parentSocket)
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	mux := http.NewServeMux()
	c := &Client{ledger: account, stateDir: dir, cacheSize: cacheSize, server: newServer(mux), disproved: disproved}
	handleBlobs(mux, blobs)
	methodReadFailure.handle(mux, func(_ context.Context, failure readFailure) (nothing, error) {
		logrus.Errorf("a read from a lazy layer failed: %s", failure.Cause)
		account.ReadFailed()
		c.report(failure.Dir, errors.New(failure.Cause))
		return nothing{}, nil
	})
	methodGuess.handle(mux, func(_ context.Context, guess Guess) (nothing, error) {
		c.Guesses.tell(guess.Dir, guess)
		return nothing{}, nil
	})
	go func() { _ = c.server.Serve(listener) }()
	if _, err := c.process(); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	account.BeforeReports(c.collectWaits)
	return c, nil
}

// Close unmounts everything and ends the child.
func (c *Client) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed.Store(true)
	if c.current != nil {
		c.current.kill()
	}
	return errors.Join(detachAll(c.stateDir.Name()), c.server.Close(), os.RemoveAll(sockets.PathIn(c.stateDir, childSocket)), c.stateDir.Close())
}

func (c *Client) process() (*process, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed.Load() {
		return nil, errors.New("lazylayerd is shutting down")
	}
	if c.current == nil || c.current.hasEnded() {
		p, err := startProcess(c.stateDir, c.cacheSize, c.reportExit)
		if err != nil {
			return nil, fmt.Errorf("starting the FUSE server: %w", err)
		}
		c.current = p
	}
	return c.current, nil
}

func (c *Client) reportExit(p *process) {
	if !c.closed.Load() {
		logrus.Errorf("%v; it is started again when a layer is next needed", p.death)
	}
	for dir := range p.mounted.Range {
		c.lastLost.Store(p)
		c.report(dir, p.death)
	}
}

// ask calls the child.
func ask[Request, Response any](ctx context.Context, c *Client, m method[Request, Response], request Request) (response Response, err error) {
	p, err := c.process()
	if err != nil {
		return response, err
	}
	return m.call(ctx, p.peer, request)
}

// Open fetches and verifies, all at once, a chain and some loose layers that
// lie further up. An error means that a blob is missing, corrupt or out of reach.
func (c *Client) Open(ctx context.Context, chain Chain, loose ...Layer) (Opened, error) {
	sound, declined := c.disproved.first(slices.Concat(chain, loose))
	opened, err := ask(ctx, c, methodOpen, openRequest{chain[:min(sound, len(chain))], loose[:max(sound-len(chain), 0)]})
	opened.Declined = cmp.Or(opened.Declined, declined)
	// A streamed layer is asked about each time: the child may have let go of it.
	if accepted := chain[:min(len(chain), len(opened.Served))]; err == nil && len(accepted) > 0 && !slices.ContainsFunc(accepted, Layer.IsStreamed) {
		const remembered = 16
		c.mu.Lock()
		defer c.mu.Unlock()
		c.accepted = slices.Insert(c.accepted[:min(len(c.accepted), remembered-1)], 0, slices.Clone(accepted))
	}
	return opened, err
}

// Accepts returns why a chain cannot be served, or nil. BuildKit asks layer by
// layer, just after the whole chain was opened, so the child is rarely called.
func (c *Client) Accepts(ctx context.Context, chain Chain) error {
	c.mu.Lock()
	known := slices.ContainsFunc(c.accepted, func(accepted Chain) bool {
		return len(accepted) >= len(chain) && slices.EqualFunc(accepted[:len(chain)], chain, func(a, b Layer) bool { return a.key() == b.key() })
	})
	c.mu.Unlock()
	if _, declined := c.disproved.first(chain); known && declined == nil {
		return nil
	}
	opened, err := c.Open(ctx, chain)
	if err == nil && opened.Declined != nil {
		return opened.Declined
	}
	return err
}

// Mount makes sure that each layer of the chain is served at its directory.
func (c *Client) Mount(ctx context.Context, chain Chain, dirs []string) (Life, error) {
	if _, declined := c.disproved.first(chain); declined != nil {
		return Life{}, fmt.Errorf("%w; `buildctl prune --all` removes what was built on it", declined)
	}
	p, err := c.process()
	if err != nil {
		return Life{}, err
	}
	for _, layer := range chain {
		if way := layer.way(); way != "" && c.ledger.WayOf(layer.Blob) == ledger.Unused {
			c.ledger.Serve(layer.Blob, layer.Index.BlobSize, way, "it was so before this daemon started")
		}
	}
	return Life{p}, p.mount(ctx, chain, dirs, c.Warmer.Load())
}

// IsMounted reports whether the child has mounted a layer at dir.
func (c *Client) IsMounted(dir string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, mounted := c.current.mounted.Load(dir)
	return mounted
}

// Unmount detaches a layer. The child lets go of it once nothing uses it.
func (c *Client) Unmount(dir string) error {
	c.mu.Lock()
	c.current.mounted.Delete(dir)
	c.mu.Unlock()
	return detach(dir)
}

// StartupFiles are what runc and a dynamically linked shell read before any
// command runs. Each would otherwise cost a round trip of its own, in turn.
var StartupFiles = []string{
	"/etc/passwd", "/etc/group", "/bin/sh", "/etc/ld.so.cache",
	"/lib64/ld-linux-x86-64.so.2", "/lib/x86_64-linux-gnu/libc.so.6", "/lib64/libc.so.6", "/lib/ld-musl-x86_64.so.1",
	"/lib/ld-linux-aarch64.so.1", "/lib/aarch64-linux-gnu/libc.so.6", "/lib/ld-musl-aarch64.so.1",
}

// Prefetch starts fetching a chain's profiles, and files of its merged view.
func (c *Client) Prefetch(ctx context.Context, chain Chain, paths []string) error {
	_, err := ask(ctx, c, methodPrefetch, prefetchRequest{chain, paths})
	return err
}
