package buildkitwire

import (
	"context"
	"errors"
	"os"

	"github.com/moby/buildkit/cache"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/exporter"
	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/source"
	"github.com/moby/buildkit/source/local"
	"github.com/moby/buildkit/version"
	"github.com/moby/buildkit/worker"
	"github.com/moby/buildkit/worker/base"
	"github.com/moby/buildkit/worker/runc"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/buildkitd"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/outputs"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/journal"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/unpack"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// hookedWorker is the worker that BuildKit uses. Each method below passes one of BuildKit's calls to the package that
// handles it.
type hookedWorker struct {
	worker.Worker
	caches    *caches.Manager
	outputs   *outputs.Outputs
	mounts    *cachemounts.Manager
	builds    *builds.Tracker
	explainer *explain.Explainer
}

var _ compat.Worker = hookedWorker{}

func (w hookedWorker) LoadRef(ctx context.Context, id string, hidden bool) (cache.ImmutableRef, error) {
	return w.caches.LoadRef(ctx, w.Worker, id, hidden)
}

func (w hookedWorker) GetRemotes(ctx context.Context, ref cache.ImmutableRef, create bool, config cacheconfig.RefConfig, all bool, group session.Group) ([]*solver.Remote, error) {
	return w.outputs.GetRemotes(ctx, ref, create, config, all, group)
}

func (w hookedWorker) Exporter(name string, sessions *session.Manager) (exporter.Exporter, error) {
	stock, err := w.Worker.Exporter(name, sessions)
	if err != nil {
		return nil, err
	}
	return w.outputs.Wrap(name, stock), nil
}

func (w hookedWorker) ResolveOp(v solver.Vertex, bridge frontend.FrontendLLBBridge, sessions *session.Manager, proxy worker.ProxyOpt) (solver.Op, error) {
	w.builds.NoteStep(v, session.AllSessionIDs(compat.SessionsOf(bridge)))
	w.mounts.NoteStep(v, bridge)
	op, err := w.Worker.ResolveOp(v, bridge, sessions, proxy)
	if err != nil {
		return nil, err
	}
	return w.explainer.WrapOp(v, op), nil
}

func (w hookedWorker) PruneCacheMounts(ctx context.Context, ids map[string]bool) error {
	w.mounts.Retire(ids)
	return w.Worker.PruneCacheMounts(ctx, ids)
}

// startWorker creates the OCI worker. It uses lazy layers if possible, and otherwise extracts layers as stock does.
func (e *extension) startWorker(ctx context.Context) (err error) {
	snapshotter, notLazy := e.chooseSnapshotter()
	var w *base.Worker
	if notLazy == nil {
		w, err = e.startLazyWorker(ctx, snapshotter)
	} else {
		w, err = e.startExtractingWorker(ctx, snapshotter, notLazy)
	}
	if err != nil {
		return err
	}
	store, downloader := w.ContentStore(), blobs.NewDownloader(e.blobs)
	if err := e.watchSources(w); err != nil {
		return err
	}

	mounts := &cachemounts.Manager{
		Defaults: e.settings.cacheMounts, Locations: e.locations, Blobs: e.blobs, Waits: &e.waits, Table: e.table, Builds: &e.builds,
		Records: w.CacheMgr, Snapshots: w.Snapshotter, ScratchDir: e.daemon.Config.Root, Lazy: e.lazy, NotLazy: notLazy,
		Journal: e.journal, Layers: compat.SnapshotTree{Records: w.MetadataStore, Snapshots: w.Snapshotter},
	}
	w.CacheMgr, w.WorkerOpt.Executor = mounts.WrappedRecords(), mounts.WrapExecutor(w.WorkerOpt.Executor)
	converter := &compress.Converter{
		Store: store, Leases: w.LeaseManager(), Records: w.CacheMgr, Locations: e.locations, Blobs: e.blobs, Downloader: downloader, Builds: &e.builds,
		WorkerDir: w.Root, IsOverlay: notLazy == nil || snapshotter.Name == "overlayfs",
	}
	w.CacheMgr = converter.WrappedRecords()
	e.worker = hookedWorker{
		Worker: w, mounts: mounts, builds: &e.builds, explainer: &e.explainer,
		caches:  &caches.Manager{Locations: e.locations, Blobs: e.blobs, Downloader: downloader, Builds: &e.builds, Store: store, Mounts: mounts, Converter: converter, Explainer: &e.explainer, Upgrade: e.settings.upgrade, NotLazy: notLazy},
		outputs: &outputs.Outputs{Store: store, Leases: w.LeaseManager(), Locations: e.locations, Blobs: e.blobs, Downloader: downloader, Waits: &e.waits, Converter: converter},
	}
	if e.lazy != nil {
		e.worker.Worker, e.worker.caches.Layers, converter.Layers = e.lazy, e.lazy, e.lazy
		e.worker.outputs.FetchFiles, e.builds.Pulled = e.lazy.FetchFiles, e.lazy.Loaded
		mounts.FinishSwaps(ctx)
		e.lazy.WhenIdle(mounts.CompleteAll)
	}
	return nil
}

// watchSources replaces the worker's sources with wrappers.
func (e *extension) watchSources(w *base.Worker) error {
	contexts, err := local.NewSource(local.Opt{CacheAccessor: w.CacheMgr}) // the worker does not expose its own
	if err != nil {
		return err
	}
	sources := []source.Source{e.builds.Watch(w.ImageSource, w.ContentStore()), e.builds.Watch(w.OCILayoutSource, w.ContentStore()), contexts, w.HTTPSource}
	if w.GitSource != nil {
		sources = append(sources, w.GitSource)
	}
	for _, stock := range sources {
		w.SourceManager.Register(e.explainer.WrapSource(stock))
	}
	return nil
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

func (e *extension) startLazyWorker(ctx context.Context, stock runc.SnapshotterFactory) (_ *base.Worker, err error) {
	cfg := e.daemon.Config
	logrus.Info("lazy layers are on") // log this before the probe, which may still turn them off
	dir := lazyworker.DirIn(cfg.Root)
	if e.journal, err = journal.OpenWithDatabases(dir, e.settings.delay); err != nil { // first, because it may empty dir
		return nil, err
	}
	if e.locations, err = locations.OpenTable(dir, &e.builds, reopenStore); err != nil {
		return nil, err
	}
	e.lazy, err = lazyworker.New(ctx, lazyworker.Options{
		Dir: dir, Journal: e.journal, ChunkCacheSize: e.settings.cacheSize, Delay: e.settings.delay, CompleteAfter: e.settings.completeAfter, Runtime: cfg.Workers.OCI.Binary,
		Blobs: e.blobOptions(dir), Table: e.table, Builds: &e.builds, WrapApplier: e.meterExtractions, CacheMountBlobs: cachemounts.BlobsInUse,
		IsLazyCacheMount: cachemounts.IsLazy,
		Stock: func(root string, snapshotter runc.SnapshotterFactory) (base.WorkerOpt, error) {
			return e.workerOptions(ctx, root, snapshotter)
		},
	})
	if err != nil {
		return nil, err
	}
	e.daemon.Started.Add(e.lazy.Unmount)
	e.blobs = e.lazy.Blobs()
	stockDir := compat.WorkerDir(cfg.Root, stock.Name)
	if _, err := os.Stat(stockDir); err == nil {
		logrus.Infof("the local cache in %s is left alone: a lazy worker has its own, in %s", stockDir, e.lazy.Dir())
	}
	return e.lazy.Worker, nil
}

func (e *extension) startExtractingWorker(ctx context.Context, snapshotter runc.SnapshotterFactory, notLazy error) (*base.Worker, error) {
	e.table.TurnedOff(notLazy)
	logrus.Warnf("lazy layers are off, so layers are extracted with the %s snapshotter: %v", snapshotter.Name, notLazy)
	e.locations = locations.NewTable(&e.builds)
	options, err := e.workerOptions(ctx, e.daemon.Config.Root, snapshotter)
	if err != nil {
		return nil, err
	}
	e.blobs = blobs.NewReader(e.blobOptions(""), options.ContentStore, nil)
	if e.journal, err = journal.Open(options.Root, e.settings.delay); err != nil {
		return nil, err
	}
	drop := func(snapshots []string) error { return journal.Drop(ctx, options, snapshots) }
	if err := e.journal.Recover(func(string) bool { return false }, drop); err != nil {
		return nil, err
	}
	options.Snapshotter = e.journal.Track(options.Snapshotter, options.MetadataStore)
	if errors.As(notLazy, new(noFUSE)) {
		stop, err := unpack.InParallel(&options, e.daemon.Config.Root)
		if err != nil {
			return nil, err
		}
		e.daemon.Started.Add(stop)
		logrus.Info("the layers of a chain are unpacked in parallel")
	}
	options.Applier = e.meterExtractions(options.Applier)
	return base.NewWorker(ctx, options)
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
	options.Executor = e.explainer.WrapExecutor(options.Executor)
	options.Differ = compress.Differ(options.Differ, options.ContentStore)
	return options, nil
}
