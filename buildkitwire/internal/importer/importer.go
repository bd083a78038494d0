// Package importer opens caches, and checks each hit before BuildKit uses it.
//
// A hit is the last point at which a missing blob can still become a miss. BuildKit's exporter silently drops a step
// whose layers it cannot find: see [Importer.LoadRef].
package importer

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/bases"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// Layers is what hits need from the lazy worker.
type Layers interface {
	// OpenIndexes fetches and verifies the indexes in a chain.
	OpenIndexes(context.Context, layer.Chain) error
	// Loaded is called for each result that a step takes from a cache. An error turns the hit into a miss.
	Loaded(context.Context, cache.ImmutableRef, session.Group) error
}

// Importer has what all of the daemon's imports and hits need.
type Importer struct {
	Backends   map[string]backend.Backend // by type
	Locations  *locations.Table
	Blobs      *blobs.Reader
	Downloader blobs.Downloader
	Builds     *builds.Tracker
	Store      content.Store
	Mounts     *cachemounts.Manager
	Claims     *bases.Claims
	// Layers is nil if layers cannot be lazy, and NotLazy then says why.
	Layers  Layers
	NotLazy error
}

// Wrap returns the importer that BuildKit must use for a type of cache, in place of stock's.
func (m *Importer) Wrap(cacheType string, stock remotecache.ResolveCacheImporterFunc) remotecache.ResolveCacheImporterFunc {
	return func(ctx context.Context, group session.Group, attrs map[string]string) (
		remotecache.Importer, ocispec.Descriptor, error,
	) {
		request := cacheImport{m, cacheType, attrs, m.Builds.Of(session.AllSessionIDs(group))}
		opened, err := m.open(ctx, request, group)
		if errors.Is(err, backend.ErrLeftToStock) {
			opened.Importer, opened.Manifest, err = stock(ctx, group, attrs)
		}
		if m.Layers == nil {
			builds.Show(ctx, fmt.Sprintf("lazy layers are off: %v", m.NotLazy))
			opened.Location = nil
		}
		if err != nil {
			return nil, opened.Manifest, request.failed(err)
		}
		return openImport{request, opened}, opened.Manifest, nil
	}
}

// cacheImport is one cache that some builds import.
type cacheImport struct {
	importer   *Importer
	cacheType  string
	attributes map[string]string
	builds     []*builds.Build
}

func (i cacheImport) name() string { return builds.CacheName(i.cacheType, i.attributes) }

// failed tells the explainer of an error, and returns it.
func (i cacheImport) failed(err error) error {
	isMissing := errdefs.IsNotFound(err) || ranges.StatusOf(err) == http.StatusNotFound
	explain.Imported(i.builds, explain.Import{Name: i.name(), IsMissing: isMissing, HasFailed: !isMissing})
	return err
}

// openImport makes a cache load its hits through an importingWorker, and registers the cache with its builds.
type openImport struct {
	cacheImport
	opened backend.Cache
}

func (i openImport) Resolve(ctx context.Context, manifest ocispec.Descriptor, id string, w worker.Worker) (
	solver.CacheManager, error,
) {
	// BuildKit wants the worker before it has parsed the records, but calls it only afterwards.
	loader := &importingWorker{Worker: w.(compat.Worker), importer: i.importer, builds: i.builds}
	records, err := i.opened.Resolve(ctx, manifest, id, loader)
	if err != nil {
		return nil, i.failed(err)
	}
	cache := importedFrom(ctx, records, i.importer.Blobs, i.opened.Location)
	cache.snapshots = i.opened.Snapshots
	loader.cache = cache
	i.offerStepLists(cache)
	for _, build := range i.builds {
		build.Import(cache)
		builds.StateOf[*imports](build).loaders.Store(loader, struct{}{})
	}
	i.offerMounts(ctx, cache)
	if cache.isOnClient() {
		// A build may share another build's hit, and keep running after that build's client has disconnected.
		for blob := range cache.Blobs() {
			i.importer.Locations.AddLocation(blob, *cache.location)
		}
	}
	if len(cache.parts) == 0 { // as for an image without an inline cache
		return records, nil
	}
	parts := slices.Clone(cache.parts)
	for j := range parts {
		parts[j].Results = importedResults{parts[j].Results, loader}
	}
	return compat.Combine(ctx, parts), nil
}

// offerStepLists passes a cache's step lists to the explainer. It treats a cache without records as missing, because
// that is how buckets and GitHub report a missing cache.
func (i cacheImport) offerStepLists(cache importedCache) {
	imported := explain.Import{Name: i.name(), IsMissing: true, Builds: cache.builds}
	for _, part := range cache.parts {
		hasRecords := part.Keys.Walk(func(string) error { return errors.New("one is enough") }) != nil
		imported.IsMissing = imported.IsMissing && !hasRecords
		imported.StepLists = append(imported.StepLists, part.SelectorsFrom(steplist.AnchorKey)...)
	}
	explain.Imported(i.builds, imported)
}

// offerMounts offers the cache mounts in each part of a cache to the builds. It keeps the order of the parts, in which
// a branch's own scope comes first.
func (i cacheImport) offerMounts(ctx context.Context, cache importedCache) {
	for _, part := range cache.parts {
		find := func(ctx context.Context, key digest.Digest) (ocispec.Descriptor, locations.Location, bool) {
			for _, remote := range remotesOf(ctx, part, compat.RootRecordDigest(key).String()) {
				if len(remote.Descriptors) == 1 {
					return remote.Descriptors[0], *cache.locationOf(remote), true
				}
			}
			return ocispec.Descriptor{}, locations.Location{}, false
		}
		i.importer.Mounts.Import(ctx, i.builds, cachemounts.Cache{
			Type: i.cacheType, Attributes: i.attributes, IsLazy: cache.location != nil, Find: find, Blobs: cache.Blobs,
		})
	}
}
