// Package lazyworker is BuildKit's OCI worker with lazy layers. It supplies that worker's snapshotter and records, and
// watches the steps that read lazy layers.
package lazyworker

import (
	"context"
	"errors"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/moby/buildkit/worker/base"
	"github.com/moby/buildkit/worker/runc"
	"github.com/opencontainers/go-digest"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/journal"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/localcopy"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/prefetch"
	"github.com/lazylayer/lazylayer/internal/snapshot"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// delaysBeforeUnmount leaves a layer in the kernel's caches for a build that follows soon.
const delaysBeforeUnmount = 3

// Options are what a Worker needs of the daemon.
type Options struct {
	// Dir is the result of [DirIn], and Journal has been opened in it.
	Dir     string
	Journal *journal.Journal
	// ChunkCacheSize is zero for the default.
	ChunkCacheSize int64
	// Delay is the daemon's delay before background work.
	Delay time.Duration
	// CompleteAfter is how long a step runs before its layers are fully downloaded. A negative value means never.
	CompleteAfter time.Duration
	// Runtime is the program that runs containers. It is empty for runc.
	Runtime string

	Blobs  blobs.Options
	Table  *layer.Table
	Builds *builds.Tracker

	// Stock returns the options that buildkitd would give a worker in Dir with that snapshotter.
	Stock func(runc.SnapshotterFactory) (base.WorkerOpt, error)
	// WrapApplier wraps the applier with which BuildKit extracts layers. Background work does not use the wrapper.
	WrapApplier func(diff.Applier) diff.Applier
	// CacheMountBlobs returns the blobs that the records of cache mounts still need.
	CacheMountBlobs func(context.Context, cache.MetadataStore) ([]digest.Digest, error)
	// IsLazyCacheMount reports whether a snapshot is the upper directory of a lazy cache mount.
	IsLazyCacheMount func(records *metadata.Store, snapshot string) bool
}

// Worker is the OCI worker with lazy layers. It is fully initialized only once New has returned.
type Worker struct {
	*base.Worker

	root       string
	locations  *locations.Table
	blobs      *blobs.Reader
	downloader blobs.Downloader
	waits      *blobs.Waits
	table      *layer.Table
	builds     *builds.Tracker

	journal         *journal.Journal
	server          *mountclient.Client
	profiler        *prefetch.Profiler
	snapshotter     *snapshot.Snapshotter
	writable        *writableOverlays
	localCopies     *localcopy.Scheduler
	series          syncmap.Map[nextOffer, *series]
	cacheMounts     syncmap.Map[string, *CacheMount] // those in use, by Dir
	cacheMountBlobs func(context.Context, cache.MetadataStore) ([]digest.Digest, error)
	hasStarted      atomic.Bool
	measured        struct {
		sync.Mutex
		totals map[string]int64 // by record, at the last measuring
	}
}

// DirIn returns the worker's directory in BuildKit's state directory. It is apart from that of stock's stargz worker.
func DirIn(stateDir string) string { return filepath.Join(stateDir, "lazylayer-v1") }

// New starts the FUSE server, and BuildKit's worker on top of it. Call [Worker.Stop] before
// BuildKit closes the worker, and [Worker.Unmount] after.
func New(ctx context.Context, options Options) (_ *Worker, err error) {
	w := &Worker{
		root: options.Dir, journal: options.Journal, locations: options.Blobs.Locations, waits: options.Blobs.Waits,
		table: options.Table, builds: options.Builds, cacheMountBlobs: options.CacheMountBlobs,
	}
	if w.server, err = mountclient.Start(w.root, options.ChunkCacheSize, w.table); err != nil {
		return nil, err
	}
	if err := clearLeftovers(ctx, w.root, options.Runtime); err != nil {
		logrus.Warnf("clearing what a killed daemon left: %v", err)
	}
	if err := w.start(ctx, options); err != nil {
		return nil, errors.Join(err, w.Unmount())
	}
	return w, nil
}

func (w *Worker) start(ctx context.Context, options Options) error {
	newSnapshotter := func(root string) (_ snapshots.Snapshotter, err error) {
		w.snapshotter, err = snapshot.New(root, w.server)
		return w.snapshotter, err
	}
	stock, err := options.Stock(runc.SnapshotterFactory{Name: compat.SnapshotterName, New: newSnapshotter})
	if err != nil {
		return err
	}
	w.blobs = blobs.NewReader(options.Blobs, stock.ContentStore, w.server)
	w.downloader = blobs.NewDownloader(w.blobs)
	w.server.ServeBlobs(w.blobs.Source, w.downloader.Download)
	if err := w.journal.DelayDatabaseSyncs(append(compat.Databases(stock), w.snapshotter.UpdateRecords)...); err != nil {
		return err
	}
	if err := w.dropTorn(ctx, stock, options.IsLazyCacheMount); err != nil {
		return err
	}
	stock.Snapshotter = w.journal.Track(stock.Snapshotter, stock.MetadataStore)
	w.writable = &writableOverlays{poolDir: stock.MountPoolRoot, uses: map[string][]*use{}}
	w.profiler = &prefetch.Profiler{Locations: w.locations, Server: w.server}

	w.snapshotter.UnmountUnusedAfter(delaysBeforeUnmount * options.Delay)
	stock.ContentStore.Store = countingStore{stock.ContentStore.Store, w}
	wrapped := stock
	wrapped.Snapshotter = workerSnapshotter{stock.Snapshotter, w, stock.ContentStore, stock.MetadataStore}
	wrapped.Applier = options.WrapApplier(stock.Applier)
	if w.Worker, err = base.NewWorker(ctx, wrapped); err != nil {
		return err
	}
	w.hasStarted.Store(true)
	w.CacheMgr = records{w.CacheMgr, w}
	err = errors.Join(compat.DropOrphanedLeases(ctx, stock.LeaseManager, stock.MetadataStore), w.forgetPruned(ctx))
	if err != nil {
		return err
	}
	w.ImageSource.CacheAccessor = imageAccessor{w.ImageSource.CacheAccessor, w.locations, w.blobs}
	w.localCopies = localcopy.New(localcopy.Options{
		CompleteAfter: options.CompleteAfter, Dir: w.root, Blobs: w.blobs, Downloader: w.downloader, Table: w.table,
		Server: w.server, Snapshots: stock.Snapshotter, Backend: w.snapshotter, Applier: stock.Applier,
		Leases: stock.LeaseManager, Records: stock.MetadataStore, Refs: w.CacheMgr, CollectGarbage: w.GarbageCollect,
		GCPolicy: stock.GCPolicy, OtherBlobs: options.CacheMountBlobs, Sync: w.journal.Sync,
	})
	return nil
}

// dropTorn removes what a crash may have left incomplete. That includes a lazy cache mount whose step outlived the
// daemon, because the step could no longer read the mount, but could still write to it.
func (w *Worker) dropTorn(ctx context.Context, stock base.WorkerOpt, isLazyCacheMount func(*metadata.Store, string) bool) error {
	drop := func(snapshots []string) error { return journal.Drop(ctx, stock, snapshots) }
	err := journal.ClearSnapshotMarkers(w.root, func(first uint64) error {
		names, err := w.snapshotter.NamesFrom(ctx, first)
		if err != nil {
			return err
		}
		return drop(names)
	})
	if err != nil {
		return err
	}
	return w.journal.Recover(func(snapshot string) bool { return isLazyCacheMount(stock.MetadataStore, snapshot) }, drop)
}

// ExtractAll replaces each mounted layer with a directory. Nothing may be using the layers, until ctx ends.
func (w *Worker) ExtractAll(ctx context.Context) { w.localCopies.ExtractAll(ctx) }

// Blobs returns the reader of the worker's blobs.
func (w *Worker) Blobs() *blobs.Reader { return w.blobs }

// Stop ends the background work.
func (w *Worker) Stop() { w.localCopies.Close() }

// Unmount unmounts every layer, and ends the FUSE server.
func (w *Worker) Unmount() error { return w.server.Close() }

// CopyFromClient stores the deferred layers that a build got from its client, before the client disconnects.
func (w *Worker) CopyFromClient(ctx context.Context, build *builds.Build) {
	var chain layer.Chain
	for _, used := range build.Layers() {
		if e := w.locations.Get(used.Digest); e.IsDeferred && e.IsOnlyOnClients() {
			chain = append(chain, e.Preferred())
		}
	}
	w.localCopies.StoreNow(ctx, chain)
}
