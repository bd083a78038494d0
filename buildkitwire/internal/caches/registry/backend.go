// Package registry is the cache backend type=registry, which also imports inline caches.
package registry

import (
	"context"
	"fmt"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// Backend implements caches.Backend and caches.EarlyOpener.
type Backend struct {
	registries *locations.Registries
	blobs      *blobs.Reader
	store      content.Store

	early caches.EarlyOpens[*download]
}

func earlyName(repository locations.Repository) string {
	return fmt.Sprintf("%s %t", repository.Name, repository.Insecure)
}

// New returns the registry backend. store must be the worker's content store.
func New(registries *locations.Registries, reader *blobs.Reader, store content.Store) *Backend {
	return &Backend{registries: registries, blobs: reader, store: store}
}

// IsLazy implements caches.Backend.
func (*Backend) IsLazy(map[string]string) bool { return true }

// OpenEarly fetches the manifest and the config in advance, for Import to reuse. It predicts that the build will use
// the longest chain.
func (b *Backend) OpenEarly(ctx context.Context, sessionID string, attrs map[string]string) caches.LikeliestChain {
	repository, err := parseRepository(attrs)
	if err != nil {
		return caches.NoChain
	}
	open := func() (*download, error) { return b.download(ctx, repository, session.NewGroup(sessionID)) }
	return b.early.Begin(ctx, sessionID, earlyName(repository), open, func(cache *download) ([]ocispec.Descriptor, locations.Location) {
		return cache.longestChain, locations.Location{Repository: repository, Sessions: []string{sessionID}}
	})
}

// Import implements caches.Backend.
func (b *Backend) Import(ctx context.Context, group session.Group, attrs map[string]string) (caches.Cache, error) {
	repository, err := parseRepository(attrs)
	if err != nil {
		return caches.Cache{}, err
	}
	sessions := session.AllSessionIDs(group)
	cache, err := b.early.TakeOver(sessions, earlyName(repository), func() (*download, error) { return b.download(ctx, repository, group) })
	if err != nil {
		return caches.Cache{}, err
	}
	return caches.Cache{Importer: remotecache.NewImporter(cache), Manifest: cache.manifest, Location: &locations.Location{Repository: repository, Sessions: sessions}}, nil
}
