// Package registry is the cache backend type=registry, which also imports inline caches.
package registry

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/resolver/limited"
	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Backend implements backend.Backend.
type Backend struct {
	Registries *locations.Registries
	Blobs      *blobs.Reader
	// Store is the worker's content store.
	Store content.Store
	Retry ranges.Retry

	slots syncmap.Map[string, *semaphore.Weighted] // by host, for all builds
	turns syncmap.Map[string, *semaphore.Weighted] // by cache
}

func parseRepository(attrs map[string]string) (locations.Repository, error) {
	if attrs["ref"] == "" {
		return locations.Repository{}, errors.New("missing ref")
	}
	name, err := reference.ParseNormalizedNamed(attrs["ref"])
	if err != nil {
		return locations.Repository{}, fmt.Errorf("ref %q: %w", attrs["ref"], err)
	}
	insecure, err := backend.BoolAttribute(attrs, "registry.insecure", false)
	return locations.Repository{Name: reference.TagNameOnly(name), Insecure: insecure}, err
}

// Import implements backend.Backend.
func (b *Backend) Import(ctx context.Context, group session.Group, attrs map[string]string, lazily bool) (backend.Cache, error) {
	if !lazily {
		return backend.Cache{}, backend.ErrLeftToStock
	}
	source, err := parseRepository(attrs)
	if err != nil {
		return backend.Cache{}, err
	}
	cache, err := b.download(ctx, source, group)
	if err != nil {
		return backend.Cache{}, err
	}
	return backend.Cache{
		Importer: remotecache.NewImporter(cache), Manifest: cache.manifest, Snapshots: []sharedcache.Snapshot{cache.snapshot},
		Location: &locations.Location{Repository: source, Sessions: session.AllSessionIDs(group)},
	}, nil
}

// Export implements backend.Backend.
func (b *Backend) Export(_ context.Context, group session.Group, attrs map[string]string) (backend.Target, error) {
	dest, err := parseRepository(attrs)
	if err != nil {
		return backend.Target{}, err
	}
	layout, err := backend.ParseLayout(attrs)
	if err != nil {
		return backend.Target{}, err
	}
	hosts, err := b.Registries.Resolver(dest, true, group).HostsFunc(reference.Domain(dest.Name))
	i := slices.IndexFunc(hosts, func(host docker.RegistryHost) bool { return host.Capabilities.Has(docker.HostCapabilityPush) })
	if i < 0 {
		return backend.Target{}, errors.Join(err, errors.New("no host of the registry takes pushes"))
	}
	host, retry := hosts[i], b.Retry
	retry.Host = "registry " + host.Host
	slots, _ := b.slots.LoadOrStore(host.Host, semaphore.NewWeighted(limited.Default.Size()))
	turn, _ := b.turns.LoadOrStore(dest.Name.String(), semaphore.NewWeighted(1))
	name := &tag{repository: repository{layout, host, dest.Name, retry}, turn: turn}
	var location *locations.Location
	if name.text() != "" {
		location = &locations.Location{Repository: dest, Sessions: session.AllSessionIDs(group)}
	}
	return backend.Target{
		Store: name.repository, Name: "exporting cache to registry", Names: []backend.Name{name}, Location: location, Slots: slots,
		Registry: reference.Domain(dest.Name), ChecksDigests: true, TakesEarlyBlobs: true,
		JustServed: func(blob digest.Digest) bool { return b.Blobs.JustServed(blob, dest) },
	}, nil
}
