package hooks

import (
	"github.com/moby/buildkit/cache/remotecache"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/exporter"
)

// WrapCache replaces stock's importer and exporter for a type of cache.
func (h *Hooks) WrapCache(cacheType string, imports remotecache.ResolveCacheImporterFunc,
	exports remotecache.ResolveCacheExporterFunc,
) (remotecache.ResolveCacheImporterFunc, remotecache.ResolveCacheExporterFunc) {
	return h.Importer.Wrap(cacheType, imports), h.Exporter.Wrap(cacheType, exports)
}

// WrapInlineCache wraps the inline backend, which has only an exporter.
func (h *Hooks) WrapInlineCache(stock remotecache.ResolveCacheExporterFunc) remotecache.ResolveCacheExporterFunc {
	return exporter.InlineByDiffID(stock)
}
