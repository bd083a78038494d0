// Package localcopy copies mounted layers onto this machine, so that a long-lived daemon stops depending on its
// registries and on FUSE. During a long step, lazy layers are fully downloaded. While no build runs, all mounted
// layers are extracted to directories.
//
// This work runs concurrently with builds and prunes. They must call [Scheduler.Busy] first, because a directory can
// replace a mount only while nothing uses the mount.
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

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/layer"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// Options are the parts of the worker that a Scheduler works on.
type Options struct {
	// Delay is how long the daemon must be idle before work starts. A daemon that was started for a single build has
	// exited by then.
	Delay time.Duration
	// CompleteAfter is how long a step must run before its layers are fully downloaded. A negative value means never.
	CompleteAfter time.Duration

	Blobs      *blobs.Reader
	Downloader blobs.Downloader
	Table      *layer.Table
	Server     *mountclient.Client
	// Snapshots is containerd's view of the worker's snapshots, and Backend the snapshotter below it.
	Snapshots      bksnapshot.Snapshotter
	Backend        *snapshot.Snapshotter
	Applier        diff.Applier
	Leases         leases.Manager
	Records        *metadata.Store
	Refs           cache.Manager
	CollectGarbage func(context.Context) error
	// Sync writes the worker's files to disk.
	Sync func() error
	// OtherBlobs returns the blobs that are mounted but belong to no snapshot.
	OtherBlobs func(context.Context, cache.MetadataStore) ([]digest.Digest, error)

	// Dir is a directory on the disk that holds the worker's data.
	Dir      string
	GCPolicy []client.PruneInfo
}

// Scheduler downloads and extracts layers in the background.
type Scheduler struct {
	Options
	ctx   context.Context
	close context.CancelFunc
	tasks sync.WaitGroup

	downloading sync.Mutex // one chain at a time

	extractedSizes map[digest.Digest]int64 // cached for layers that did not fit; only the idle work uses it

	mu       sync.Mutex
	busy     int
	stopIdle context.CancelFunc
	idleOver chan struct{}
	moreIdle func(context.Context)
}

// Start returns a running Scheduler, which assumes that the daemon is idle.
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

// AlsoWhenIdle sets extra work to run after the Scheduler's own idle work.
func (s *Scheduler) AlsoWhenIdle(work func(context.Context)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.moreIdle = work
}

// Busy stops the idle work until done is called. The channel is closed once the idle work has ended and released its
// resources.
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

// Step fully downloads a chain if the step that runs on it turns out to be long, because the registry might delete
// the blobs meanwhile. ctx must end when the step ends.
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
