package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/azblob"
	"github.com/moby/buildkit/cache/remotecache/gha"
	"github.com/moby/buildkit/cache/remotecache/inline"
	"github.com/moby/buildkit/cache/remotecache/local"
	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/moby/buildkit/control"
	"github.com/moby/buildkit/frontend"
	dockerfile "github.com/moby/buildkit/frontend/dockerfile/builder"
	"github.com/moby/buildkit/frontend/gateway"
	"github.com/moby/buildkit/frontend/gateway/forwarder"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/bboltcachestorage"
	"github.com/moby/buildkit/util/db/boltutil"
	"github.com/moby/buildkit/util/db/compaction"
	"github.com/moby/buildkit/worker"
	policy "github.com/moby/policy-helpers"
	bolt "go.etcd.io/bbolt"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/lazyworker"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/outputs"
)

// builder is BuildKit's controller, and the parts that it is made from.
type builder struct {
	cfg        *config.Config
	settings   settings
	compaction []compaction.Config // none, or the one policy for all databases
	sessions   *session.Manager
	registries *blobs.Registries
	catalog    *blobs.Catalog
	ledger     *ledger.Ledger
	builds     builds.Tracker

	lazy    *lazyworker.Layers // nil if layers cannot be lazy
	notLazy error              // and then, why

	caches     *caches.Backend
	controller *control.Controller
}

func newBuilder(ctx context.Context, cfg *config.Config, own settings, t *telemetry, started *closers) (b *builder, err error) {
	b = &builder{cfg: cfg, settings: own}
	if b.ledger, err = startLedger(cfg.Root, started); err != nil {
		return nil, err
	}
	if b.compaction, err = compactionPolicy(cfg, t); err != nil {
		return nil, err
	}
	if b.sessions, err = session.NewManager(); err != nil {
		return nil, err
	}
	concurrency := fetch.DefaultConcurrency
	if cfg.System != nil && cfg.System.MaxRegistryConcurrency != nil {
		concurrency = *cfg.System.MaxRegistryConcurrency
	}
	b.registries = blobs.NewRegistries(cfg.Registries, b.sessions, concurrency)
	if b.catalog, err = blobs.NewCatalog(b.registries, b.ledger); err != nil {
		return nil, err
	}
	w, err := b.newWorker(ctx, started)
	if err != nil {
		return nil, err
	}
	w.SourceManager.Register(b.builds.Watch(w.ImageSource, w.ContentStore()))
	w.SourceManager.Register(b.builds.Watch(w.OCILayoutSource, w.ContentStore()))
	var guarded worker.Worker = w
	if b.lazy != nil {
		guarded = b.lazy.GuardFileOps(w)
	}
	workers := &worker.Controller{}
	if err := workers.Add(outputs.Worker{Worker: chunked.Worker{Worker: caches.Worker{Worker: guarded, Catalog: b.catalog}}, Catalog: b.catalog}); err != nil {
		return nil, err
	}
	b.catalog.UseStore(w.ContentStore())
	b.caches = &caches.Backend{
		Sessions: b.sessions, Registries: b.registries, Catalog: b.catalog, Builds: &b.builds, Store: w.ContentStore(),
		NotLazy: b.notLazy, UpgradeZstd: own.upgradeZstd,
	}
	if b.lazy != nil {
		b.caches.Layers = b.lazy
	}

	options := control.Opt{
		SessionManager:   b.sessions,
		WorkerController: workers,
		LeaseManager:     w.LeaseManager(),
		ContentStore:     w.ContentStore(),
		GarbageCollect:   w.GarbageCollect,
		Entitlements:     cfg.Entitlements,
		ProxyNetwork:     cfg.ProxyNetwork,
		HistoryConfig:    cfg.History,
		TraceCollector:   t.forwarded,
		MeterProvider:    t.metrics,
		GracefulStop:     ctx.Done(),
	}
	if w.CDIManager() != nil {
		options.Entitlements = append(options.Entitlements, "device")
	}
	b.addCacheBackends(&options)
	if err := errors.Join(b.addFrontends(&options), b.addProvenanceEnv(&options), b.addDatabases(&options, w)); err != nil {
		return nil, err
	}
	if b.controller, err = control.NewController(options); err != nil {
		return nil, err
	}
	started.add(b.controller.Close)
	if b.lazy != nil {
		started.add(b.lazy.Grace().End)
		started.add(b.lazy.Completer().Close)
	}
	return b, nil
}

func compactionPolicy(cfg *config.Config, t *telemetry) ([]compaction.Config, error) {
	rules, err := cfg.Compaction.Policy()
	if err != nil {
		return nil, fmt.Errorf("[compaction]: %w", err)
	}
	if !cfg.Compaction.Enabled {
		return nil, nil
	}
	rules.Metrics, err = compaction.NewMetrics(t.metrics, cfg.Root)
	return []compaction.Config{rules}, err
}

func (b *builder) addFrontends(options *control.Opt) (err error) {
	frontends, workers := b.cfg.Frontends, options.WorkerController.Infos()
	options.Frontends = map[string]frontend.Frontend{}
	if onByDefault(frontends.Dockerfile.Enabled) {
		options.Frontends["dockerfile.v0"] = forwarder.NewGatewayForwarder(workers, dockerfile.Build)
	}
	if onByDefault(frontends.Gateway.Enabled) {
		options.Frontends["gateway.v0"], err = gateway.NewGatewayFrontend(workers, frontends.Gateway.AllowedRepositories)
	}
	return err
}

func (b *builder) addCacheBackends(options *control.Opt) {
	var verifier func() (*policy.Verifier, error)
	signing := b.cfg.Cache.GHA
	if signing != nil && (signing.Sign != nil || signing.Verify.Required) {
		verifier = sync.OnceValues(func() (*policy.Verifier, error) {
			return policy.NewVerifier(policy.Config{StateDir: filepath.Join(b.cfg.Root, "policy")})
		})
	}
	options.ResolveCacheImporterFuncs = map[string]remotecache.ResolveCacheImporterFunc{
		"azblob":   azblob.ResolveCacheImporterFunc(),
		"gha":      gha.ResolveCacheImporterFunc(signing, verifier),
		"local":    b.caches.ResolveLocalImporter,
		"registry": b.caches.ResolveRegistryImporter,
		"s3":       b.caches.ResolveS3Importer,
	}
	for name, resolve := range options.ResolveCacheImporterFuncs {
		options.ResolveCacheImporterFuncs[name] = b.caches.Importer(resolve)
	}
	options.ResolveCacheExporterFuncs = map[string]remotecache.ResolveCacheExporterFunc{
		"azblob":   b.caches.Chunked(azblob.ResolveCacheExporterFunc()),
		"gha":      b.caches.Chunked(gha.ResolveCacheExporterFunc(signing, verifier)),
		"inline":   inline.ResolveCacheExporterFunc(),
		"local":    b.caches.Upgraded(b.caches.Chunked(local.ResolveCacheExporterFunc(b.sessions))),
		"registry": b.caches.Upgraded(b.caches.ResolveRegistryExporter),
		"s3":       b.caches.Upgraded(b.caches.ResolveS3Exporter),
	}
}

// addProvenanceEnv merges the directory's JSON files, later names winning.
func (b *builder) addProvenanceEnv(options *control.Opt) error {
	files, err := os.ReadDir(b.cfg.ProvenanceEnvDir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return fmt.Errorf("provenanceEnvDir: %w", err)
	}
	for _, file := range files {
		if file.IsDir() || filepath.Ext(file.Name()) != ".json" {
			continue
		}
		path := filepath.Join(b.cfg.ProvenanceEnvDir, file.Name())
		text, err := os.ReadFile(path)
		if err == nil {
			err = json.Unmarshal(withoutBOM(text), &options.ProvenanceEnv)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return nil
}

// addDatabases keeps a lazy worker's apart from stock's. Each would drop the other's
// cache keys, and its build records would name blobs that the other does not have.
func (b *builder) addDatabases(options *control.Opt, w worker.Worker) (err error) {
	dir := b.cfg.Root
	if b.lazy != nil {
		dir = b.lazy.WorkerRoot()
	}
	if options.CacheStore, err = bboltcachestorage.NewStore(filepath.Join(dir, "cache.db"), b.compaction...); err != nil {
		return err
	}
	results := caches.Results{CacheResultStorage: worker.NewCacheResultStorage(options.WorkerController), Worker: w}
	options.CacheManager = solver.NewCacheManager(context.Background(), "local", options.CacheStore, results)
	settings := &bolt.Options{FreelistType: bolt.FreelistMapType, NoFreelistSync: true}
	options.HistoryDB, err = boltutil.SafeOpen(filepath.Join(dir, "history.db"), 0o600, settings, b.compaction...)
	return err
}

func onByDefault(setting *bool) bool { return setting == nil || *setting }
