// Package objects holds the code shared by the backends that store a cache as plain objects: one object for each
// blob, and a manifest that lists the blobs. These are s3, gha and azblob.
//
// Stock BuildKit reads and writes the same objects, but only downloads blobs whole.
package objects

import (
	"context"

	"github.com/moby/buildkit/session"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// Cache is one cache, opened for one import or export. Its errors name the cache.
type Cache interface {
	// Blobs returns the store through which the daemon reads the cache's blobs.
	Blobs() *locations.Store
	// ReadManifests returns the manifests that exist, the preferred one first.
	ReadManifests(context.Context) ([]Manifest, error)
	// Target prepares the cache for an export.
	Target(context.Context) (backend.Target, error)
}

// Backend implements backend.Backend.
type Backend struct {
	// Open returns the cache that the attributes describe, without making a request to it.
	Open  func(ctx context.Context, attrs map[string]string) (Cache, error)
	Blobs *blobs.Reader
}

// Import implements backend.Backend. Unlike stock's importer, it gives the layers their indexes, so that a daemon whose
// layers cannot be lazy exports them again.
func (b Backend) Import(ctx context.Context, group session.Group, attrs map[string]string, lazily bool) (backend.Cache, error) {
	cache, err := b.Open(ctx, attrs)
	if err != nil {
		return backend.Cache{}, err
	}
	manifests, err := cache.ReadManifests(ctx)
	if err != nil {
		return backend.Cache{}, err
	}
	location := &locations.Location{Store: cache.Blobs(), Sessions: session.AllSessionIDs(group)}
	records := importer{manifests: manifests, provider: backend.Provider{Blobs: b.Blobs, Location: location}}
	if store, ok := cache.(backend.Store); ok && !lazily {
		records.presence = &presence{store: store}
	}
	opened := backend.Cache{Importer: records, Location: location}
	for _, manifest := range manifests {
		opened.Snapshots = append(opened.Snapshots, manifest.Snapshot())
	}
	return opened, nil
}

// Export implements backend.Backend.
func (b Backend) Export(ctx context.Context, group session.Group, attrs map[string]string) (backend.Target, error) {
	cache, err := b.Open(ctx, attrs)
	if err != nil {
		return backend.Target{}, err
	}
	target, err := cache.Target(ctx)
	target.Location = &locations.Location{Store: cache.Blobs(), Sessions: session.AllSessionIDs(group)}
	return target, err
}

// InAzure returns the target of a store whose blobs are in Azure's storage.
func InAzure(store backend.Store, name string, names ...backend.Name) backend.Target {
	const parallelBlobs = 16
	slots := semaphore.NewWeighted(parallelBlobs)
	return backend.Target{
		Store: store, Name: name, Names: names, Slots: slots, IsGzipOnly: true, TakesEarlyBlobs: true, EvictsBlobs: true,
	}
}
