// Package localcopy copies mounted layers onto this machine, so that a long-lived daemon stops depending on its
// registries and on FUSE. During a long step, lazy layers are fully downloaded. While no build runs, all mounted
// layers are extracted to directories.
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
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// Options are the parts of the worker that a Scheduler works on.
type Options struct {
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

	mu sync.Mutex // orders new tasks before Close
}

// New returns a Scheduler, which must be closed.
func New(options Options) *Scheduler {
	s := &Scheduler{Options: options}
	s.ctx, s.close = context.WithCancel(context.Background())
	return s
}

// Close abandons the downloads under way.
func (s *Scheduler) Close() {
	s.mu.Lock()
	s.close()
	s.mu.Unlock()
	s.tasks.Wait()
}

// Step fully downloads a chain if the step that runs on it turns out to be long, because the registry might delete
// the blobs meanwhile. ctx must end when the step ends.
func (s *Scheduler) Step(ctx context.Context, chain layer.Chain) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.CompleteAfter < 0 || s.ctx.Err() != nil {
		return
	}
	s.tasks.Go(func() {
		step, stop := context.WithCancel(ctx)
		defer stop()
		defer context.AfterFunc(s.ctx, stop)()
		select {
		case <-time.After(s.CompleteAfter):
			s.download(step, chain)
		case <-step.Done():
		}
	})
}
