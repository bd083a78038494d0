package caches

import (
	"context"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// Layers is what the caches need from the lazy worker.
type Layers interface {
	// OpenIndexes fetches and verifies the indexes in a chain.
	OpenIndexes(context.Context, layer.Chain) error
	// AwaitProfiles returns once the profiles have the reads of all steps that have ended.
	AwaitProfiles()
	// Loaded is called for each result that a step takes from a cache. An error turns the hit into a miss.
	Loaded(context.Context, cache.ImmutableRef, session.Group) error
}

// Manager stands between BuildKit and the backends.
type Manager struct {
	Locations  *locations.Table
	Blobs      *blobs.Reader
	Downloader blobs.Downloader
	Builds     *builds.Tracker
	Store      content.Store
	Mounts     *cachemounts.Manager
	Converter  *compress.Converter
	Upgrade    Upgrade

	// Layers is nil if layers cannot be lazy, and NotLazy then says why.
	Layers  Layers
	NotLazy error

	backends map[string]Backend // by type
}

// Add registers a backend, and returns the importer and exporter that BuildKit should use instead of stock's. All
// backends must be added before the first build.
func (m *Manager) Add(cacheType string, stock Stock, ours Backend) Stock {
	if m.backends == nil {
		m.backends = map[string]Backend{}
	}
	m.backends[cacheType] = ours
	return Stock{Importer: m.importerOf(cacheType, stock, ours), Exporter: m.exporterOf(stock, ours)}
}

// Anticipate starts opening a cache as soon as a build names it, and probes the blobs of its likeliest chain, so that
// connections are already open at a hit. BuildKit would open the cache only after the frontend has run and the base
// image is resolved. ctx must end with the build.
func (m *Manager) Anticipate(ctx context.Context, build *builds.Build, cacheType string, attrs map[string]string) {
	backend, ok := m.backends[cacheType].(EarlyOpener)
	if !ok || m.Layers == nil {
		return
	}
	wait := backend.OpenEarly(ctx, build.Session(), attrs)
	go func() {
		chain := m.register(wait())
		for _, l := range chain[:min(len(chain), fetch.DefaultConcurrency)] {
			go m.probe(ctx, []*builds.Build{build}, l.Blob) //nolint:errcheck // a hit probes again and reports the error
		}
	}()
}

// probe checks that a blob exists, unless an earlier probe for one of the builds has found it.
func (m *Manager) probe(ctx context.Context, users []*builds.Build, blob digest.Digest) error {
	if slices.ContainsFunc(users, func(b *builds.Build) bool { _, ok := b.Found.Load(blob); return ok }) {
		return nil
	}
	err := m.Blobs.Check(ctx, blob)
	for i := 0; i < len(users) && err == nil; i++ {
		users[i].Found.Store(blob, struct{}{})
	}
	return err
}

// register records the layers' location in the location table. It returns the layers that can be mounted, which are those
// below the first layer that is not a plain tar.
func (m *Manager) register(layers []ocispec.Descriptor, location locations.Location) (chain layer.Chain) {
	mountable := true
	for _, desc := range layers {
		described, ok := m.Locations.Add(desc)
		if !ok {
			mountable = mountable && desc.Size == 0
			continue
		}
		if m.Locations.AddLocation(desc.Digest, location); mountable {
			chain = append(chain, described.Preferred())
		}
	}
	return chain
}
