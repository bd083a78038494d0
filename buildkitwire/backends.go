package buildkitwire

import (
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/signing"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches/azblob"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches/gha"
	localcache "github.com/lazylayer/lazylayer/buildkitwire/internal/caches/local"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches/objects"
	registrycache "github.com/lazylayer/lazylayer/buildkitwire/internal/caches/registry"
	s3cache "github.com/lazylayer/lazylayer/buildkitwire/internal/caches/s3"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// WrapCache replaces stock's importer and exporter for a cache type with those of our backend.
func (e *extension) WrapCache(cacheType string, importer remotecache.ResolveCacheImporterFunc, exporter remotecache.ResolveCacheExporterFunc) (
	remotecache.ResolveCacheImporterFunc, remotecache.ResolveCacheExporterFunc,
) {
	stock := caches.Stock{Importer: importer, Exporter: exporter}
	var ours caches.Backend = stock
	switch cacheType {
	case "azblob":
		ours, stock = e.objectBackend(azblob.Service{Retry: e.retry()}, stock)
	case "gha":
		ours, stock = e.objectBackend(e.gitHub(), stock)
	case "local":
		ours = localcache.Backend{Stock: stock, Sessions: e.daemon.Sessions, Blobs: e.blobs}
	case "registry":
		ours = registrycache.New(e.registries, e.blobs, e.Worker().ContentStore())
	case "s3":
		backend := s3cache.Backend{Stock: stock, Blobs: e.blobs}
		ours, stock = backend, backend.Plain()
	}
	wrapped := e.Caches.Add(cacheType, stock, ours)
	return wrapped.Importer, wrapped.Exporter
}

func (e *extension) objectBackend(service objects.Service, stock caches.Stock) (ours caches.Backend, plain caches.Stock) {
	backend := &objects.Backend{Service: service, Stock: stock, Blobs: e.blobs, ScratchDir: e.daemon.Config.Root}
	return backend, backend.Plain()
}

func (e *extension) gitHub() *gha.Service {
	service := &gha.Service{Retry: e.retry()}
	if rules := e.daemon.Config.Cache.GHA; rules != nil {
		service.Signing, service.Verifier = *rules, signing.NewVerifier(rules.Verify.Policy, e.daemon.Verifier)
	}
	return service
}

func (e *extension) retry() ranges.Retry {
	return ranges.Retry{Patience: e.settings.patience, Waiting: e.waits.Report}
}

func (e *extension) WrapInlineCache(stock remotecache.ResolveCacheExporterFunc) remotecache.ResolveCacheExporterFunc {
	return caches.InlineByDiffID(stock)
}

// reopenStore restores access to an azblob or s3 cache's blobs after a restart, from the saved settings.
func reopenStore(saved map[string]string) *locations.Store {
	if azblob.HasSaved(saved) {
		return azblob.Reopen(saved)
	}
	return s3cache.Reopen(saved)
}
