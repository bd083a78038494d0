package caches

import (
	"context"
	"fmt"
	"slices"

	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/progress"
	"github.com/moby/buildkit/worker"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
)

func (m *Manager) importerOf(cacheType string, stock Stock, ours Backend) remotecache.ResolveCacheImporterFunc {
	return func(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Importer, ocispec.Descriptor, error) {
		backend := ours
		if m.Layers == nil && ours.IsLazy(attrs) {
			_ = progress.OneOff(ctx, fmt.Sprintf("lazylayer: lazy layers are off: %v", m.NotLazy))(nil)
			backend = stock
		}
		opened, err := backend.Import(ctx, group, attrs)
		i := importer{opened, cacheType, attrs, m, m.Builds.Of(session.AllSessionIDs(group))}
		if err != nil {
			i.noteFailure(err)
			return nil, opened.Manifest, err
		}
		return i, opened.Manifest, nil
	}
}

// importer makes a cache load its hits through an importingWorker, and registers the cache with its builds.
type importer struct {
	cache      Cache
	cacheType  string
	attributes map[string]string
	manager    *Manager
	builds     []*builds.Build
}

func (i importer) Resolve(ctx context.Context, manifest ocispec.Descriptor, id string, w worker.Worker) (solver.CacheManager, error) {
	loader := &importingWorker{Worker: w.(compat.Worker), manager: i.manager, builds: i.builds}
	records, err := i.cache.Resolve(ctx, manifest, id, loader)
	if err != nil {
		i.noteFailure(err)
		return nil, err
	}
	loader.cache = newImportedCache(ctx, records, i.manager.Blobs, i.cache.Location)
	i.noteStepLists(loader.cache)
	for _, build := range i.builds {
		build.Import(loader.cache)
	}
	i.importMounts(ctx, loader.cache)
	if location := i.cache.Location; location != nil && location.IsOnClient() {
		// A build may share another build's hit, and keep running after that build's client has disconnected.
		for blob := range loader.cache.blobs() {
			i.manager.Locations.AddLocation(blob, *location)
		}
	}
	if len(loader.cache.parts) == 0 { // as for an image without an inline cache
		return records, nil
	}
	parts := slices.Clone(loader.cache.parts)
	for j := range parts {
		parts[j].Results = importedResults{parts[j].Results, loader}
	}
	return compat.Combine(ctx, parts), nil
}
