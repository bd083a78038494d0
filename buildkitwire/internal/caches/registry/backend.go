// Package registry is the cache backend type=registry, which also imports inline caches.
package registry

import (
	"context"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/internal/origin"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Backend implements caches.Backend and caches.EarlyOpener.
type Backend struct {
	registries *origin.Registries
	catalog    *origin.Catalog
	store      content.Store

	early syncmap.Map[earlyKey, func() (*download, error)]
}

type earlyKey struct {
	session, ref string
	insecure     bool
}

// New takes the worker's store.
func New(registries *origin.Registries, catalog *origin.Catalog, store content.Store) *Backend {
	return &Backend{registries: registries, catalog: catalog, store: store}
}

// IsLazy implements caches.Backend.
func (*Backend) IsLazy(map[string]string) bool { return true }

// OpenEarly fetches the manifest and the config, which Import then takes over. It bets on the longest chain.
func (b *Backend) OpenEarly(ctx context.Context, sessionID string, attrs map[string]string) func() ([]ocispec.Descriptor, origin.Location) {
	none := func() ([]ocispec.Descriptor, origin.Location) { return nil, origin.Location{} }
	repository, err := parseRepository(attrs)
	if err != nil {
		return none // Import reports it
	}
	key := earlyKey{sessionID, repository.Name.String(), repository.Insecure}
	result := sync.OnceValues(func() (*download, error) { return b.download(ctx, repository, session.NewGroup(sessionID)) })
	if _, known := b.early.LoadOrStore(key, result); known {
		return none
	}
	context.AfterFunc(ctx, func() { b.early.Delete(key) })
	return func() ([]ocispec.Descriptor, origin.Location) {
		cache, err := result()
		if err != nil {
			return none()
		}
		return cache.longestChain, origin.Location{Repository: repository, Sessions: []string{sessionID}}
	}
}

// Import implements caches.Backend.
func (b *Backend) Import(ctx context.Context, group session.Group, attrs map[string]string) (caches.Cache, error) {
	repository, err := parseRepository(attrs)
	if err != nil {
		return caches.Cache{}, err
	}
	sessions := session.AllSessionIDs(group)
	result := func() (*download, error) { return b.download(ctx, repository, group) }
	for _, id := range sessions {
		if started, ok := b.early.LoadAndDelete(earlyKey{id, repository.Name.String(), repository.Insecure}); ok {
			result = started
		}
	}
	cache, err := result()
	if err != nil {
		return caches.Cache{}, err
	}
	return caches.Cache{Importer: remotecache.NewImporter(cache), Manifest: cache.manifest, Location: &origin.Location{Repository: repository, Sessions: sessions}}, nil
}
