// Package localcopy copies mounted layers onto this machine, so that a long-lived daemon stops
// depending on its registries and on FUSE. Under a long step, lazy layers are fetched to their
// end. While no build runs, all mounted layers are extracted to directories.
//
// It works beside builds and prunes, which must call [Scheduler.Busy] first: a mount
// can give way to a directory only while nothing uses it.
package localcopy

import (
	"context"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/moby/buildkit/client"
	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/layer"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/origin"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// Options are the parts of the worker that a Scheduler works on.
type Options struct {
	// Delay is how long the daemon idles before work starts. One that was started for a single build has exited by then.
	Delay time.Duration
	// CompleteAfter is how long a step runs before its layers are fetched whole. Negative is never.
	CompleteAfter time.Duration

	Catalog *origin.Catalog
	Table   *layer.Table
	Server  *mountclient.Client
	// Snapshots is containerd's view of the worker's snapshots, and Backend the snapshotter below it.
	Snapshots      bksnapshot.Snapshotter
	Backend        *snapshot.Snapshotter
	Applier        diff.Applier
	Leases         leases.Manager
	Records        *metadata.Store
	Refs           cache.Manager
	CollectGarbage func(context.Context) error
	// OtherBlobs returns those that are mounted, but are no snapshot's.
	OtherBlobs func(context.Context, cache.MetadataStore) ([]digest.Digest, error)

	// Dir is on the disk that holds all that.
	Dir      string
	GCPolicy []client.PruneInfo
}

// Scheduler does that work in the background.
type Scheduler struct {
	Options
	ctx   context.Context
	close context.CancelFunc
	tasks sync.WaitGroup

	downloading sync.Mutex // one chain at a time

	extractedSizes map[digest.Digest]int64 // of the layers that had no room; only the idle work uses it

	mu       sync.Mutex
	busy     int
	stopIdle context.CancelFunc
	idleOver chan struct{}
	moreIdle func(context.Context)
}

// Start returns a Scheduler of a daemon that is idle.
func Start(options Options) *Scheduler {
	s := &Scheduler{Options: options}
	s.ctx, s.close = context.WithCancel(context.Background())
	s.beginIdle()
	return s
}

// Close abandons the work under way.
func (s *Scheduler) Close() error {
	s.mu.Lock()
	s.close()
	s.mu.Unlock()
	s.tasks.Wait()
	return nil
}

// later runs task after a delay, unless ctx ends first. The caller holds s.mu.
func (s *Scheduler) later(ctx context.Context, delay time.Duration, task func()) (over chan struct{}) {
	over = make(chan struct{})
	if s.ctx.Err() != nil {
		close(over)
		return over
	}
	s.tasks.Go(func() {
		defer close(over)
		select {
		case <-time.After(delay):
			task()
		case <-ctx.Done():
		}
	})
	return over
}

func (s *Scheduler) beginIdle() {
	ctx, stop := context.WithCancel(s.ctx)
	s.stopIdle, s.idleOver = stop, s.later(ctx, s.Delay, func() {
		s.makeNative(ranges.InBackground(ctx))
		s.mu.Lock()
		more := s.moreIdle
		s.mu.Unlock()
		if more != nil {
			more(ranges.InBackground(ctx))
		}
	})
}

// AlsoWhenIdle sets work that follows the Scheduler's own.
func (s *Scheduler) AlsoWhenIdle(work func(context.Context)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.moreIdle = work
}

// Busy stops the idle work until done is called. The channel is closed once that
// work has let go of everything.
func (s *Scheduler) Busy() (stopped <-chan struct{}, done func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.busy++
	s.stopIdle()
	return s.idleOver, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.busy--; s.busy == 0 {
			s.beginIdle()
		}
	}
}

// Step downloads a chain if the step that runs on it, for as long as ctx lives, turns
// out to be long. Nothing says that a registry keeps its blobs meanwhile.
func (s *Scheduler) Step(ctx context.Context, chain layer.Chain) {
	if s.CompleteAfter < 0 {
		return
	}
	waiting, stop := context.WithCancel(ctx)
	detach := context.AfterFunc(s.ctx, stop)
	context.AfterFunc(waiting, func() { detach() })
	s.mu.Lock()
	defer s.mu.Unlock()
	s.later(waiting, s.CompleteAfter, func() { s.download(waiting, chain) })
}
