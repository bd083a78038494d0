package buildkitwire

import (
	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/signing"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/azblob"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/gha"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/local"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/registry"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/s3"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/exporter"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// backends returns the backend for each type of cache. store is the worker's content store.
func (e *extension) backends(store content.Store) map[string]backend.Backend {
	retry := ranges.Retry{Patience: e.settings.patience, Waiting: e.waits.Report}
	gitHub := &gha.Service{Retry: retry}
	if rules := e.daemon.Config.Cache.GHA; rules != nil {
		gitHub.Signing, gitHub.Verifier = *rules, signing.NewVerifier(rules.Verify.Policy, e.daemon.Verifier)
	}
	return map[string]backend.Backend{
		"azblob":   objects.Backend{Open: azblob.Service{Retry: retry}.Open, Blobs: e.blobs},
		"gha":      objects.Backend{Open: gitHub.Open, Blobs: e.blobs},
		"local":    local.Backend{Sessions: e.daemon.Sessions, Blobs: e.blobs, Retry: retry},
		"registry": &registry.Backend{Registries: e.registries, Blobs: e.blobs, Store: store, Retry: retry},
		"s3":       objects.Backend{Open: s3.Service{Retry: retry}.Open, Blobs: e.blobs},
	}
}

// WrapCache replaces stock's importer and exporter for a type of cache.
func (e *extension) WrapCache(cacheType string, imports remotecache.ResolveCacheImporterFunc,
	exports remotecache.ResolveCacheExporterFunc,
) (remotecache.ResolveCacheImporterFunc, remotecache.ResolveCacheExporterFunc) {
	return e.Importer.Wrap(cacheType, imports), e.Exporter.Wrap(cacheType, exports)
}

func (e *extension) WrapInlineCache(stock remotecache.ResolveCacheExporterFunc) remotecache.ResolveCacheExporterFunc {
	return exporter.InlineByDiffID(stock)
}

// reopenStore restores access to an azblob or s3 cache's blobs after a restart, from the saved settings.
func reopenStore(saved map[string]string) *locations.Store {
	if azblob.HasSaved(saved) {
		return azblob.Reopen(saved)
	}
	return s3.Reopen(saved)
}
