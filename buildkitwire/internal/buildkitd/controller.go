package buildkitd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/azblob"
	"github.com/moby/buildkit/cache/remotecache/gha"
	"github.com/moby/buildkit/cache/remotecache/inline"
	"github.com/moby/buildkit/cache/remotecache/local"
	"github.com/moby/buildkit/cache/remotecache/registry"
	"github.com/moby/buildkit/cache/remotecache/s3"
	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/moby/buildkit/control"
	"github.com/moby/buildkit/frontend"
	dockerfile "github.com/moby/buildkit/frontend/dockerfile/builder"
	"github.com/moby/buildkit/frontend/gateway"
	"github.com/moby/buildkit/frontend/gateway/forwarder"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/bboltcachestorage"
	"github.com/moby/buildkit/util/db/boltutil"
	"github.com/moby/buildkit/util/db/compaction"
	"github.com/moby/buildkit/worker"
	"github.com/sirupsen/logrus"
	bolt "go.etcd.io/bbolt"
)

func (d *Daemon) newController(ctx context.Context, extension Extension, t *telemetry) (*control.Controller, error) {
	w, workers := extension.Worker(), &worker.Controller{}
	if err := workers.Add(w); err != nil {
		return nil, err
	}
	logrus.Infof("found worker %q, labels=%v", w.ID(), w.Labels())
	options := control.Opt{
		SessionManager:   d.Sessions,
		WorkerController: workers,
		LeaseManager:     w.LeaseManager(),
		ContentStore:     w.ContentStore(),
		GarbageCollect:   w.GarbageCollect,
		Entitlements:     d.Config.Entitlements,
		ProxyNetwork:     d.Config.ProxyNetwork,
		HistoryConfig:    d.Config.History,
		TraceCollector:   t.forwarded,
		MeterProvider:    t.metrics,
		GracefulStop:     ctx.Done(),
	}
	if w.CDIManager() != nil {
		options.Entitlements = append(options.Entitlements, "device")
	}
	d.addCacheBackends(&options, extension)
	err := errors.Join(d.addFrontends(&options), d.addProvenanceEnv(&options), d.addDatabases(&options, extension))
	if err != nil {
		return nil, err
	}
	for name, stock := range options.Frontends {
		options.Frontends[name] = extension.WrapFrontend(stock)
	}
	return control.NewController(options)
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

func (d *Daemon) addFrontends(options *control.Opt) (err error) {
	frontends, workers := d.Config.Frontends, options.WorkerController.Infos()
	options.Frontends = map[string]frontend.Frontend{}
	if onByDefault(frontends.Dockerfile.Enabled) {
		options.Frontends["dockerfile.v0"] = forwarder.NewGatewayForwarder(workers, dockerfile.Build)
	}
	if onByDefault(frontends.Gateway.Enabled) {
		options.Frontends["gateway.v0"], err = gateway.NewGatewayFrontend(workers, frontends.Gateway.AllowedRepositories)
	}
	return err
}

func (d *Daemon) addCacheBackends(options *control.Opt, extension Extension) {
	signing, verifier := d.Config.Cache.GHA, d.Verifier
	importers := map[string]remotecache.ResolveCacheImporterFunc{
		"azblob":   azblob.ResolveCacheImporterFunc(),
		"gha":      gha.ResolveCacheImporterFunc(signing, verifier),
		"local":    local.ResolveCacheImporterFunc(d.Sessions),
		"registry": registry.ResolveCacheImporterFunc(d.Sessions, options.ContentStore, extension.RegistryHosts()),
		"s3":       s3.ResolveCacheImporterFunc(),
	}
	exporters := map[string]remotecache.ResolveCacheExporterFunc{
		"azblob":   azblob.ResolveCacheExporterFunc(),
		"gha":      gha.ResolveCacheExporterFunc(signing, verifier),
		"inline":   extension.WrapInlineCache(inline.ResolveCacheExporterFunc()),
		"local":    local.ResolveCacheExporterFunc(d.Sessions),
		"registry": registry.ResolveCacheExporterFunc(d.Sessions, extension.RegistryHosts()),
		"s3":       s3.ResolveCacheExporterFunc(),
	}
	for name := range importers {
		importers[name], exporters[name] = extension.WrapCache(name, importers[name], exporters[name])
	}
	options.ResolveCacheImporterFuncs, options.ResolveCacheExporterFuncs = importers, exporters
}

// addProvenanceEnv merges the directory's JSON files, later names winning.
func (d *Daemon) addProvenanceEnv(options *control.Opt) error {
	files, err := os.ReadDir(d.Config.ProvenanceEnvDir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return fmt.Errorf("provenanceEnvDir: %w", err)
	}
	for _, file := range files {
		if file.IsDir() || filepath.Ext(file.Name()) != ".json" {
			continue
		}
		path := filepath.Join(d.Config.ProvenanceEnvDir, file.Name())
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

func (d *Daemon) addDatabases(options *control.Opt, extension Extension) (err error) {
	dir := extension.DatabaseDir()
	options.CacheStore, err = bboltcachestorage.NewStore(filepath.Join(dir, "cache.db"), d.compaction...)
	if err != nil {
		return err
	}
	results := extension.WrapResults(worker.NewCacheResultStorage(options.WorkerController))
	options.CacheManager = solver.NewCacheManager(context.Background(), "local", options.CacheStore, results)
	settings := &bolt.Options{FreelistType: bolt.FreelistMapType, NoFreelistSync: true}
	options.HistoryDB, err = boltutil.SafeOpen(filepath.Join(dir, "history.db"), 0o600, settings, d.compaction...)
	return err
}

func onByDefault(setting *bool) bool { return setting == nil || *setting }
