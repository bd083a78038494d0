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
	"github.com/lazylayer/lazylayer/buildkitwire/internal/exporter"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/hooks"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/importer"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/outputs"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/idle"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/journal"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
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
	journal *journal.Journal
	// lazy is nil if layers cannot be lazy, and notLazy then says why.
	lazy      *lazyworker.Worker
	notLazy   error
	isOverlay bool
}

// startWorker creates the OCI worker. It uses lazy layers if possible, and otherwise extracts layers as stock does.
func (e *extension) startWorker(ctx context.Context) (err error) {
	var w ociWorker
	if snapshotter, notLazy := e.chooseSnapshotter(); notLazy == nil {
		w, err = e.startLazyWorker(ctx, snapshotter)
	} else {
		w, err = e.startExtractingWorker(ctx, snapshotter, notLazy)
	}
	if err != nil {
		return err
	}
	e.Hooks, err = hooks.Install(w.Worker, e.featuresOf(ctx, w))
	return err
}

func (e *extension) featuresOf(ctx context.Context, w ociWorker) hooks.Features {
	store, downloader := w.ContentStore(), blobs.NewDownloader(e.blobs)
	mounts := cachemounts.New(ctx, cachemounts.Options{
		Defaults: e.settings.cacheMounts, Locations: e.locations, Blobs: e.blobs, Waits: &e.waits, Table: e.table, Builds: &e.builds,
		Records: w.CacheMgr, Snapshots: w.Snapshotter, ScratchDir: e.daemon.Config.Root, Lazy: w.lazy, NotLazy: w.notLazy,
		Journal: w.journal, Layers: compat.SnapshotTree{Records: w.MetadataStore, Snapshots: w.Snapshotter},
	})
	var layers lazyLayers
	var idleTasks []idle.Task
	if w.lazy != nil {
		layers, idleTasks = w.lazy, []idle.Task{w.lazy.ExtractAll, mounts.CompleteAll}
	}
	converter := &compress.Converter{
		Store: store, Leases: w.LeaseManager(), Records: w.CacheMgr, Locations: e.locations, Blobs: e.blobs, Downloader: downloader,
		WorkerDir: w.Root, IsOverlay: w.isOverlay, Layers: layers,
	}
	backends := e.backends(store)
	return hooks.Features{
		Builds: &e.builds, Locations: e.locations, Blobs: e.blobs, Journal: w.journal, Idle: idle.Start(e.settings.delay, idleTasks...), Lazy: w.lazy,
		Mounts: mounts, Converter: converter,
		Importer: &importer.Importer{
			Backends: backends, Locations: e.locations, Blobs: e.blobs, Downloader: downloader, Builds: &e.builds, Store: store,
			Mounts: mounts, Layers: layers, NotLazy: w.notLazy,
		},
		Exporter: &exporter.Exporter{
			Backends: backends, Locations: e.locations, Blobs: e.blobs, Downloader: downloader, Store: store, Mounts: mounts,
			Converter: converter, Upgrade: e.settings.upgrade, ScratchDir: e.daemon.Config.Root, Layers: layers,
		},
		Outputs: &outputs.Outputs{
			Store: store, Leases: w.LeaseManager(), Locations: e.locations, Blobs: e.blobs, Downloader: downloader,
			Waits: &e.waits, Converter: converter, Layers: layers,
		},
		Reporter: &report.Reporter{Table: e.table, File: e.settings.summaryFile},
	}
}

// lazyLayers is what the other features need of a lazy worker. It stays nil without one.
type lazyLayers interface {
	importer.Layers
	exporter.Layers
	compress.Layers
	outputs.Layers
}

// noFUSE means that the host, not a setting, rules out lazy layers: overlayfs works, but not on top of FUSE.
type noFUSE struct{ error }

// chooseSnapshotter returns the snapshotter that buildkitd would use. If lazy layers cannot replace it, notLazy says
// why.
func (e *extension) chooseSnapshotter() (stock runc.SnapshotterFactory, notLazy error) {
	cfg := e.daemon.Config
	switch stock, notLazy = buildkitd.Snapshotter(cfg); {
	case notLazy != nil:
	case cfg.Workers.OCI.UserRemapUnsupported != "":
		notLazy = errors.New("worker.oci.userRemapUnsupported is set")
	case !e.settings.lazy:
		notLazy = errTurnedOff
	default:
		if err := snapshot.Supported(cfg.Root); err != nil {
			notLazy = noFUSE{err}
		}
	}
	return stock, notLazy
}

func (e *extension) startLazyWorker(ctx context.Context, stock runc.SnapshotterFactory) (ociWorker, error) {
	cfg := e.daemon.Config
	logrus.Info("lazy layers are on") // log this before the probe, which may still turn them off
	dir := lazyworker.DirIn(cfg.Root)
	unsynced, err := journal.OpenWithDatabases(dir, e.settings.delay) // first, because it may empty dir
	if err != nil {
		return ociWorker{}, err
	}
	if e.locations, err = locations.OpenTable(dir, &e.builds, reopenStore); err != nil {
		return ociWorker{}, err
	}
	lazy, err := lazyworker.New(ctx, lazyworker.Options{
		Dir: dir, Journal: unsynced, ChunkCacheSize: e.settings.cacheSize, Delay: e.settings.delay, CompleteAfter: e.settings.completeAfter, Runtime: cfg.Workers.OCI.Binary,
		Blobs: e.blobOptions(dir), Table: e.table, Builds: &e.builds, WrapApplier: e.meterExtractions, CacheMountBlobs: cachemounts.BlobsInUse,
		IsLazyCacheMount: cachemounts.IsLazy,
		Stock: func(root string, snapshotter runc.SnapshotterFactory) (base.WorkerOpt, error) {
			return e.workerOptions(ctx, root, snapshotter)
		},
	})
	if err != nil {
		return ociWorker{}, err
	}
	e.daemon.Started.Add(lazy.Unmount)
	e.blobs = lazy.Blobs()
	stockDir := compat.WorkerDir(cfg.Root, stock.Name)
	if _, err := os.Stat(stockDir); err == nil {
		logrus.Infof("the local cache in %s is left alone: a lazy worker has its own, in %s", stockDir, lazy.Dir())
	}
	return ociWorker{Worker: lazy.Worker, journal: unsynced, lazy: lazy, isOverlay: true}, nil
}

func (e *extension) startExtractingWorker(ctx context.Context, snapshotter runc.SnapshotterFactory, notLazy error) (ociWorker, error) {
	e.table.TurnedOff(notLazy)
	logrus.Warnf("lazy layers are off, so layers are extracted with the %s snapshotter: %v", snapshotter.Name, notLazy)
	e.locations = locations.NewTable(&e.builds)
	options, err := e.workerOptions(ctx, e.daemon.Config.Root, snapshotter)
	if err != nil {
		return ociWorker{}, err
	}
	e.blobs = blobs.NewReader(e.blobOptions(""), options.ContentStore, nil)
	unsynced, err := journal.Open(options.Root, e.settings.delay)
	if err != nil {
		return ociWorker{}, err
	}
	drop := func(snapshots []string) error { return journal.Drop(ctx, options, snapshots) }
	if err := unsynced.Recover(func(string) bool { return false }, drop); err != nil {
		return ociWorker{}, err
	}
	options.Snapshotter = unsynced.Track(options.Snapshotter, options.MetadataStore)
	if errors.As(notLazy, new(noFUSE)) {
		stop, err := unpack.InParallel(&options, e.daemon.Config.Root)
		if err != nil {
			return ociWorker{}, err
		}
		e.daemon.Started.Add(stop)
		logrus.Info("the layers of a chain are unpacked in parallel")
	}
	options.Applier = e.meterExtractions(options.Applier)
	w, err := base.NewWorker(ctx, options)
	return ociWorker{Worker: w, journal: unsynced, notLazy: notLazy, isOverlay: snapshotter.Name == "overlayfs"}, err
}

func (e *extension) blobOptions(scratchDir string) blobs.Options {
	reads := ranges.Options{Patience: e.settings.patience, UserAgent: version.UserAgent()}
	if system := e.daemon.Config.System; system != nil && system.MaxRegistryConcurrency != nil {
		reads.Concurrency = max(*system.MaxRegistryConcurrency, 1)
	}
	return blobs.Options{
		Locations: e.locations, HostsOf: e.registries.HostsOf, CopiesOf: e.builds.CopiesOf, Ranges: reads,
		Costs: e.table, Waits: &e.waits, ScratchDir: scratchDir,
	}
}

// workerOptions returns buildkitd's worker options, plus the wrappers that the lazy and the extracting worker share.
func (e *extension) workerOptions(ctx context.Context, root string, snapshotter runc.SnapshotterFactory) (base.WorkerOpt, error) {
	options, err := e.daemon.WorkerOptions(root, snapshotter, e.registries.Hosts())
	if err != nil {
		return options, err
	}
	if err := blobs.DropUnfinished(ctx, options.ContentStore); err != nil {
		logrus.Warnf("clearing what a killed daemon left: %v", err)
	}
	options.ContentStore.Store = meteredStore{options.ContentStore.Store, e.table, e.locations}
	options.Differ = compress.Differ(options.Differ, options.ContentStore)
	return options, nil
}
