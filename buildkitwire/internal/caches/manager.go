package caches

import (
	"context"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/origin"
)

// maxAnticipatedIndexBytes bounds what a build that misses the cache has fetched in vain.
const maxAnticipatedIndexBytes = 8 << 20

// Layers is the worker's side of a cache.
type Layers interface {
	// OpenIndexes fetches and verifies the indexes in a chain.
	OpenIndexes(context.Context, layer.Chain) error
	// Profiles returns what builds have read of those layers that they mounted.
	Profiles(context.Context, []layer.Layer) (map[digest.Digest]fetch.Profile, error)
}

// Manager stands between BuildKit and the backends.
type Manager struct {
	Catalog *origin.Catalog
	Builds  *builds.Tracker
	Store   content.Store
	Mounts  *cachemounts.Manager
	// UpgradeZstd takes compression=zstd for zstd:chunked, on the backends that are lazy.
	UpgradeZstd bool

	// Layers is nil if layers cannot be lazy, and NotLazy then says why.
	Layers  Layers
	NotLazy error

	backends map[string]Backend // by type
}

// Add returns what BuildKit is to call in place of stock. All backends are added before the first build.
func (m *Manager) Add(cacheType string, stock Stock, ours Backend) Stock {
	if m.backends == nil {
		m.backends = map[string]Backend{}
	}
	m.backends[cacheType] = ours
	return Stock{Importer: m.importerOf(cacheType, stock, ours), Exporter: m.exporterOf(stock, ours)}
}

// Anticipate starts on a cache as soon as a build names it, and on the indexes of its likeliest chain.
// BuildKit would ask only once the frontend has run and the base image is resolved. ctx must end with the build.
func (m *Manager) Anticipate(ctx context.Context, sessionID, cacheType string, attrs map[string]string) {
	backend, ok := m.backends[cacheType].(EarlyOpener)
	if !ok || m.Layers == nil {
		return
	}
	wait := backend.OpenEarly(ctx, sessionID, attrs)
	go func() {
		chain := m.register(wait())
		var indexBytes int64
		for i, l := range chain {
			if indexBytes += min(l.Index.TailSize, maxAnticipatedIndexBytes+1); indexBytes > maxAnticipatedIndexBytes {
				chain = chain[:i]
				break
			}
		}
		_ = m.Layers.OpenIndexes(ctx, chain) // a hit asks again, and reports it
	}()
}

// register notes where the layers are, and returns those that may be mounted:
// the ones below the first that is not a plain tar.
func (m *Manager) register(layers []ocispec.Descriptor, location origin.Location) (chain layer.Chain) {
	mountable := true
	for _, desc := range layers {
		described, ok := m.Catalog.Add(desc)
		if !ok {
			mountable = mountable && desc.Size == 0
			continue
		}
		if m.Catalog.AddLocation(desc.Digest, location); mountable {
			chain = append(chain, described.Preferred())
		}
	}
	return chain
}
