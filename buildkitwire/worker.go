package buildkitwire

import (
	"context"
	"errors"
	"os"

	"github.com/moby/buildkit/version"
	"github.com/moby/buildkit/worker/base"
	"github.com/moby/buildkit/worker/runc"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/buildkitd"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/journal"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/toplayer"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/unpack"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// ociWorker is BuildKit's worker, with the storage below it.
type ociWorker struct {
	*base.Worker
	journal   *journal.Journal
	locations *locations.Table
	blobs     *blobs.Reader
	isOverlay bool
	// lazy is nil if layers cannot be lazy, and notLazy then says why.
	lazy    *lazyworker.Worker
	notLazy error
}

// startWorker creates the OCI worker. It uses lazy layers if possible, and otherwise extracts layers as stock does.
func (s *setup) startWorker(ctx context.Context) (ociWorker, error) {
	snapshotter, notLazy := s.chooseSnapshotter()
	if notLazy != nil {
		return s.startExtractingWorker(ctx, snapshotter, notLazy)
	}
	return s.startLazyWorker(ctx, snapshotter)
}

// noFUSE means that the host, not a setting, rules out lazy layers: overlayfs works, but not on top of FUSE.
type noFUSE struct{ error }

// chooseSnapshotter returns the snapshotter that buildkitd would use. If lazy layers cannot replace it, notLazy says
// why.
func (s *setup) chooseSnapshotter() (stock runc.SnapshotterFactory, notLazy error) {
	cfg := s.daemon.Config
	stock, notLazy = buildkitd.Snapshotter(cfg)
	switch {
	case notLazy != nil:
	case cfg.Workers.OCI.UserRemapUnsupported != "":
		notLazy = errors.New("worker.oci.userRemapUnsupported is set")
	case !s.settings.lazy:
		notLazy = errTurnedOff
	default:
		if err := snapshot.Supported(cfg.Root); err != nil {
			notLazy = noFUSE{err}
		}
	}
	return stock, notLazy
}

func (s *setup) startLazyWorker(ctx context.Context, stock runc.SnapshotterFactory) (ociWorker, error) {
	cfg := s.daemon.Config
	logrus.Info("lazy layers are on") // log this before the probe, which may still turn them off
	dir := lazyworker.DirIn(cfg.Root)
	unsynced, err := journal.OpenWithDatabases(dir, s.settings.delay) // first, because it may empty dir
	if err != nil {
		return ociWorker{}, err
	}
	table, err := locations.OpenTable(dir, &s.builds, reopenStore)
	if err != nil {
		return ociWorker{}, err
	}
	lazy, err := lazyworker.New(ctx, lazyworker.Options{
		Dir: dir, Journal: unsynced, Blobs: s.blobOptions(table, dir), Table: s.table, Builds: &s.builds,
		ChunkCacheSize: s.settings.cacheSize, Delay: s.settings.delay, CompleteAfter: s.settings.completeAfter,
		Runtime: cfg.Workers.OCI.Binary, WrapApplier: s.meterExtractions,
		CacheMountBlobs: cachemounts.BlobsInUse, IsLazyCacheMount: cachemounts.IsLazy,
		Stock: func(ours runc.SnapshotterFactory) (base.WorkerOpt, error) {
			return s.workerOptions(ctx, dir, ours, table)
		},
	})
	if err != nil {
		return ociWorker{}, err
	}
	s.daemon.Started.Add(lazy.Unmount)
	stockDir := compat.WorkerDir(cfg.Root, stock.Name)
	if _, err := os.Stat(stockDir); err == nil {
		logrus.Infof("the local cache in %s is left alone: a lazy worker has its own, in %s", stockDir, dir)
	}
	return ociWorker{
		Worker: lazy.Worker, journal: unsynced, locations: table, blobs: lazy.Blobs(), isOverlay: true, lazy: lazy,
	}, nil
}

func (s *setup) startExtractingWorker(ctx context.Context, snapshotter runc.SnapshotterFactory, notLazy error) (
	ociWorker, error,
) {
	s.table.TurnedOff(notLazy)
	logrus.Warnf("lazy layers are off, so layers are extracted with the %s snapshotter: %v", snapshotter.Name, notLazy)
	table := locations.NewTable(&s.builds)
	options, err := s.workerOptions(ctx, s.daemon.Config.Root, snapshotter, table)
	if err != nil {
		return ociWorker{}, err
	}
	unsynced, err := journal.Open(options.Root, s.settings.delay)
	if err != nil {
		return ociWorker{}, err
	}
	drop := func(snapshots []string) error { return journal.Drop(ctx, options, snapshots) }
	if err := unsynced.Recover(func(string) bool { return false }, drop); err != nil {
		return ociWorker{}, err
	}
	options.Snapshotter = unsynced.Track(options.Snapshotter, options.MetadataStore)
	if errors.As(notLazy, new(noFUSE)) {
		stop, err := unpack.InParallel(&options, s.daemon.Config.Root)
		if err != nil {
			return ociWorker{}, err
		}
		s.daemon.Started.Add(stop)
		logrus.Info("the layers of a chain are unpacked in parallel")
	}
	options.Applier = s.meterExtractions(options.Applier)
	reader := blobs.NewReader(s.blobOptions(table, ""), options.ContentStore, nil)
	w, err := base.NewWorker(ctx, options)
	return ociWorker{
		Worker: w, journal: unsynced, locations: table, blobs: reader,
		isOverlay: snapshotter.Name == "overlayfs", notLazy: notLazy,
	}, err
}

func (s *setup) blobOptions(table *locations.Table, scratchDir string) blobs.Options {
	reads := ranges.Options{Patience: s.settings.patience, UserAgent: version.UserAgent()}
	if system := s.daemon.Config.System; system != nil && system.MaxRegistryConcurrency != nil {
		reads.Concurrency = max(*system.MaxRegistryConcurrency, 1)
	}
	return blobs.Options{
		Locations: table, HostsOf: s.registries.HostsOf, CopiesOf: s.builds.CopiesOf, Ranges: reads,
		Costs: s.table, Waits: &s.waits, ScratchDir: scratchDir,
	}
}

// workerOptions returns buildkitd's worker options, plus the wrappers that the lazy and the extracting worker share.
func (s *setup) workerOptions(ctx context.Context, root string, snapshotter runc.SnapshotterFactory, table *locations.Table) (
	base.WorkerOpt, error,
) {
	options, err := s.daemon.WorkerOptions(root, snapshotter, s.registries.Hosts())
	if err != nil {
		return options, err
	}
	if err := blobs.DropUnfinished(ctx, options.ContentStore); err != nil {
		logrus.Warnf("clearing what a killed daemon left: %v", err)
	}
	options.ContentStore.Store = meteredStore{options.ContentStore.Store, s.table, table}
	options.Snapshotter = toplayer.Snapshotter(options.Snapshotter)
	options.Differ = compress.Differ(options.Differ, options.ContentStore)
	return options, nil
}
