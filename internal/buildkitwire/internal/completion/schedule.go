// Package completion makes a long-lived builder independent of its registries
// and of FUSE. Under a long step, lazy layers are fetched to their end. While
// no build runs, all mounted layers become native directories.
//
// It works beside builds and prunes, which must call [Completer.Busy] first: a mount
// can give way to a directory only while nothing uses it.
package completion

import (
	"context"
	"sync"
	"time"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/moby/buildkit/snapshot"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/snapshotter"
)

// delay is how long a step runs, or the daemon idles, before work starts. A
// daemon that was started for one short build has exited by then.
const delay = 10 * time.Second

// Worker is what completion works on.
type Worker struct {
	Catalog *blobs.Catalog
	Ledger  *ledger.Ledger
	Server  *mountserver.Client
	// Snapshots is the worker's snapshotter, and Backend the one below it.
	Snapshots snapshot.Snapshotter
	Backend   *snapshotter.Snapshotter
	Records   *metadata.Store
	Refs      cache.Manager
}

// Completer does that work in the background.
type Completer struct {
	Worker
	ctx   context.Context
	close context.CancelFunc
	tasks sync.WaitGroup

	securing sync.Mutex // one chain at a time

	mu       sync.Mutex
	busy     int
	stopIdle context.CancelFunc
	idleOver chan struct{}
}

// Start returns a Completer of a daemon that is idle.
func Start(worker Worker) *Completer {
	c := &Completer{Worker: worker}
	c.ctx, c.close = context.WithCancel(context.Background())
	c.beginIdle()
	return c
}

// Close abandons the work under way.
func (c *Completer) Close() error {
	c.mu.Lock()
	c.close()
	c.mu.Unlock()
	c.tasks.Wait()
	return nil
}

// later runs task after the delay, unless ctx ends first. The caller holds c.mu.
func (c *Completer) later(ctx context.Context, task func()) (over chan struct{}) {
	over = make(chan struct{})
	if c.ctx.Err() != nil {
		close(over)
		return over
	}
	c.tasks.Go(func() {
		defer close(over)
		select {
		case <-time.After(delay):
			task()
		case <-ctx.Done():
		}
	})
	return over
}

func (c *Completer) beginIdle() {
	ctx, stop := context.WithCancel(c.ctx)
	c.stopIdle, c.idleOver = stop, c.later(ctx, func() { c.makeNative(ctx) })
}

// Busy stops the idle work until done is called. The channel is closed once that
// work has let go of everything.
func (c *Completer) Busy() (stopped <-chan struct{}, done func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.busy++
	c.stopIdle()
	return c.idleOver, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.busy--; c.busy == 0 {
			c.beginIdle()
		}
	}
}

// Step secures a chain if the step that runs on it, for as long as ctx lives, turns
// out to be long. Nothing says that a registry keeps its blobs meanwhile.
func (c *Completer) Step(ctx context.Context, chain mountserver.Chain) {
	waiting, stop := context.WithCancel(ctx)
	detach := context.AfterFunc(c.ctx, stop)
	context.AfterFunc(waiting, func() { detach() })
	c.mu.Lock()
	defer c.mu.Unlock()
	c.later(waiting, func() { c.secure(waiting, chain) })
}
