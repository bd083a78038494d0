// Package client is the daemon's side of the FUSE server. It starts the server process, restarts it when it has died,
// and answers its requests for ranges of blobs.
//
// An unmounted layer is an empty directory, which would silently give a build wrong results. Call [Client.Mount]
// before every use of a layer.
package client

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

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	"github.com/lazylayer/lazylayer/internal/util/sockets"
)

// Client is safe for concurrent use.
type Client struct {
	Failures
	table     *layer.Table
	stateDir  *os.File
	settings  protocol.Settings
	warmers   warmers
	mux       *http.ServeMux
	server    *http.Server
	disproved *layer.DisprovedIndexes
	lifetime  context.Context // ends with Close
	end       context.CancelFunc
	// probePassed is set once the kernel has passed the probe, so that a restarted server skips it.
	probePassed atomic.Bool
	wasOff      bool                    // lazy layers were off before the probe; keep the original reason
	lastLost    atomic.Pointer[process] // the last server that died with layers mounted

	mu       sync.Mutex
	current  *process
	accepted []layer.Chain // recently accepted chains, newest first
}

// Start removes stale mounts under stateDir and starts the server, without waiting until it is ready. If the kernel
// then fails the probe, every layer is declined. See [fetch.OpenCache] for cacheSize.
func Start(stateDir string, cacheSize int64, table *layer.Table) (*Client, error) {
	// Restrict the mode even if the directory exists, because layers hold set-ID programs and files of every build.
	if err := errors.Join(os.MkdirAll(stateDir, 0o700), os.Chmod(stateDir, 0o700)); err != nil {
		return nil, err
	}
	disproved, err := layer.LoadDisprovedIndexes(stateDir)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(detach(probeDir(stateDir).overlay()), detachAll(stateDir)); err != nil {
		return nil, err
	}
	dir, err := os.Open(stateDir)
	if err != nil {
		return nil, err
	}
	listener, err := sockets.ListenIn(dir, protocol.DaemonSocket)
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	mux := http.NewServeMux()
	c := &Client{table: table, stateDir: dir, mux: mux, server: protocol.NewServer(mux), disproved: disproved}
	c.lifetime, c.end = context.WithCancel(context.Background())
	c.warmers = startWarmers(c.lifetime)
	c.settings = protocol.Settings{CacheSize: cacheSize, Warmers: c.warmers.threads}
	c.wasOff = !table.Report(context.Background()).Lazy
	protocol.ReportReadFailure.Handle(mux, func(_ context.Context, failure protocol.ReadFailure) error {
		logrus.Errorf("a read from a lazy layer failed: %s", failure.Cause)
		table.ReadFailed()
		c.report(failure.Dir, failure.Cause)
		return nil
	})
	go func() { _ = c.server.Serve(listener) }()
	if _, err := c.process(); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	table.BeforeReports(c.collectWaits)
	return c, nil
}

// ServeBlobs answers the server's requests for blobs from now on. Call it before opening a layer.
func (c *Client) ServeBlobs(source protocol.SourceFunc, download protocol.DownloadFunc) {
	protocol.HandleBlobs(c.mux, source, download)
}

// Close unmounts everything and ends the server.
func (c *Client) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.end()
	if c.current != nil {
		c.current.kill()
		<-c.current.probeCleared
	}
	socket := sockets.PathIn(c.stateDir, protocol.ServerSocket)
	return errors.Join(detachAll(c.stateDir.Name()), c.server.Close(), os.RemoveAll(socket), c.stateDir.Close())
}

// latest returns the most recent server, which may have ended.
func (c *Client) latest() *process {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.current
}

// process returns a running server, which it starts if necessary.
func (c *Client) process() (*process, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lifetime.Err() != nil {
		return nil, errors.New("lazylayerd is shutting down")
	}
	if c.current == nil || c.current.hasEnded() {
		if c.current != nil {
			<-c.current.probeCleared
		}
		p, err := startProcess(c.stateDir, c.settings, c.reportExit)
		if err != nil {
			return nil, fmt.Errorf("starting the FUSE server: %w", err)
		}
		c.current = p
		go c.probe(p)
	}
	return c.current, nil
}

func (c *Client) reportExit(p *process) {
	if c.lifetime.Err() == nil {
		logrus.Errorf("%v; it is started again when a layer is next needed", p.death)
	}
	for dir := range p.mounted.Range {
		c.lastLost.Store(p)
		c.report(dir, p.death)
	}
}

// Open fetches and verifies, in parallel, a chain and some loose layers that lie somewhere above it. An error means
// that a blob is missing, corrupt or unreachable.
func (c *Client) Open(ctx context.Context, chain layer.Chain, loose ...layer.Layer) (protocol.Opened, error) {
	sound, declined := c.disproved.First(slices.Concat(chain, loose))
	request := protocol.OpenRequest{Chain: chain[:min(sound, len(chain))], Loose: loose[:max(sound-len(chain), 0)]}
	opened, err := ask(ctx, c, protocol.Open.Call, request)
	if errors.Is(err, errCannotServe) {
		return protocol.Opened{Declined: layer.ErrorIn(err)}, nil
	}
	opened.Declined = cmp.Or(opened.Declined, declined)
	// Do not remember a chain with a streamed layer, because the server may close that layer in the meantime.
	accepted := chain[:min(len(chain), len(opened.Served))]
	if err == nil && len(accepted) > 0 && !slices.ContainsFunc(accepted, layer.Layer.IsStreamed) {
		const remembered = 16
		c.mu.Lock()
		defer c.mu.Unlock()
		c.accepted = slices.Insert(c.accepted[:min(len(c.accepted), remembered-1)], 0, slices.Clone(accepted))
	}
	return opened, err
}

// Accepts returns nil if a chain can be served, and otherwise the reason why not. It rarely has to call the server,
// because BuildKit asks about each layer just after the whole chain was opened.
func (c *Client) Accepts(ctx context.Context, chain layer.Chain) error {
	isSame := func(a, b layer.Layer) bool { return a.Identity() == b.Identity() }
	c.mu.Lock()
	known := slices.ContainsFunc(c.accepted, func(accepted layer.Chain) bool {
		return len(accepted) >= len(chain) && slices.EqualFunc(accepted[:len(chain)], chain, isSame)
	})
	c.mu.Unlock()
	if _, declined := c.disproved.First(chain); known && declined == nil {
		return nil
	}
	opened, err := c.Open(ctx, chain)
	if err == nil && opened.Declined != nil {
		return opened.Declined
	}
	return err
}

// Mount makes sure that each layer of the chain is served at its directory.
func (c *Client) Mount(ctx context.Context, chain layer.Chain, dirs []string) (Instance, error) {
	if _, declined := c.disproved.First(chain); declined != nil {
		return Instance{}, fmt.Errorf("%w; `buildctl prune --all` removes what was built on it", declined)
	}
	p, err := c.probedProcess(ctx)
	if errors.Is(err, errCannotServe) {
		return Instance{}, fmt.Errorf("%w; `buildctl prune --all` removes what was built on mounted layers", err)
	} else if err != nil {
		return Instance{}, err
	}
	for _, l := range chain {
		if l.Kind != layer.KindDirectory {
			c.table.Mounted(l)
		}
	}
	return Instance{p}, p.mount(ctx, chain, dirs)
}

// IsMounted reports whether the server has mounted a layer at dir.
func (c *Client) IsMounted(dir string) bool {
	_, mounted := c.latest().mounted.Load(dir)
	return mounted
}

// Unmount detaches a layer. The server closes the layer once nothing uses it.
func (c *Client) Unmount(dir string) error {
	c.latest().mounted.Delete(dir)
	return detach(dir)
}
