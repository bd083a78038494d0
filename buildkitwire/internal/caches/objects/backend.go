// Package objects holds the code shared by the backends that store a cache as plain objects: one object for each
// blob, and a manifest that lists the blobs. gha and azblob use it for import and export, and s3 only for import.
//
// Stock BuildKit reads and writes the same objects, but uploads blobs one at a time and only downloads them whole.
package objects

import (
	"context"
	"fmt"
	"io"

	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// Service is one type of cache.
type Service interface {
	// Handles is false for a cache that is left to stock.
	Handles(attrs map[string]string) bool
	// Open returns the store that the attributes describe, without making a request.
	Open(attrs map[string]string) (Store, error)
}

// Store is one cache, opened for one import or export. Its methods retry temporary failures, and their errors name
// the cache.
type Store interface {
	// Blobs returns the store through which the daemon reads the cache's blobs.
	Blobs() *locations.Store
	// ReadManifests returns the manifests that exist, the preferred one first.
	ReadManifests(context.Context) ([]Manifest, error)
	HasBlob(context.Context, digest.Digest) (bool, error)

	// BeginExport returns the export's name in a build's progress.
	BeginExport(context.Context) (name string, _ error)
	// WriteBlob uploads a blob. Unless isLastTry is set, it may give up on a conflict, because the export tries
	// again.
	WriteBlob(ctx context.Context, blob digest.Digest, content *io.SectionReader, isLastTry bool) error
	WriteManifest(ctx context.Context, text []byte) error
}

// Backend implements caches.Backend and caches.EarlyOpener.
type Backend struct {
	Service    Service
	Stock      caches.Stock
	Blobs      *blobs.Reader
	ScratchDir string

	early caches.EarlyOpens[opened]
}

// earlyName identifies a cache by a digest of its attributes, because the attributes themselves hold secrets.
func earlyName(attrs map[string]string) string {
	return digest.FromString(fmt.Sprintf("%q", attrs)).String()
}

type opened struct {
	store     Store
	manifests []Manifest
}

// IsLazy implements caches.Backend.
func (b *Backend) IsLazy(attrs map[string]string) bool { return b.Service.Handles(attrs) }

func (b *Backend) open(ctx context.Context, attrs map[string]string) (cache opened, err error) {
	if cache.store, err = b.Service.Open(attrs); err == nil {
		cache.manifests, err = cache.store.ReadManifests(ctx)
	}
	return cache, err
}

// OpenEarly reads the manifests in advance, for Import to reuse. It predicts that the build will use the longest
// chain of the preferred manifest.
func (b *Backend) OpenEarly(ctx context.Context, sessionID string, attrs map[string]string) caches.LikeliestChain {
	if !b.IsLazy(attrs) {
		return caches.NoChain
	}
	open := func() (opened, error) { return b.open(ctx, attrs) }
	return b.early.Begin(ctx, sessionID, earlyName(attrs), open, func(cache opened) ([]ocispec.Descriptor, locations.Location) {
		if len(cache.manifests) == 0 {
			return caches.NoChain()
		}
		return cache.manifests[0].longestChain(), locations.Location{Store: cache.store.Blobs(), Sessions: []string{sessionID}}
	})
}

// Import implements caches.Backend.
func (b *Backend) Import(ctx context.Context, group session.Group, attrs map[string]string) (caches.Cache, error) {
	if !b.IsLazy(attrs) {
		return b.Stock.Import(ctx, group, attrs)
	}
	importer, location, _, err := b.importerOf(ctx, group, attrs)
	return caches.Cache{Importer: importer, Location: location}, err
}

func (b *Backend) importerOf(ctx context.Context, group session.Group, attrs map[string]string) (Importer, *locations.Location, Store, error) {
	sessions := session.AllSessionIDs(group)
	cache, err := b.early.TakeOver(sessions, earlyName(attrs), func() (opened, error) { return b.open(ctx, attrs) })
	if err != nil {
		return Importer{}, nil, nil, err
	}
	for _, manifest := range cache.manifests {
		if manifest.Note != "" {
			_ = progress.OneOff(ctx, manifest.Note)(nil)
		}
	}
	location := &locations.Location{Store: cache.store.Blobs(), Sessions: sessions}
	return Importer{Manifests: cache.manifests, Provider: caches.StoreProvider{Blobs: b.Blobs, Location: location}}, location, cache.store, nil
}

// Export implements caches.Backend.
func (b *Backend) Export(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Exporter, error) {
	if !b.IsLazy(attrs) {
		return b.Stock.Export(ctx, group, attrs)
	}
	store, err := b.Service.Open(attrs)
	if err != nil {
		return nil, err
	}
	name, err := store.BeginExport(ctx)
	if err != nil {
		return nil, err
	}
	return newExporter(name, store, b.Blobs, b.ScratchDir), nil
}

// Plain returns a replacement for stock's importer and exporter, for gzip exports and for a daemon whose layers
// cannot be lazy. The replacement also uploads in parallel, and re-exports the indexes of imported blobs.
func (b *Backend) Plain() caches.Stock {
	return caches.Stock{Exporter: b.Export, Importer: func(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Importer, ocispec.Descriptor, error) {
		if !b.IsLazy(attrs) {
			return b.Stock.Importer(ctx, group, attrs)
		}
		importer, _, store, err := b.importerOf(ctx, group, attrs)
		importer.presence = &presence{store: store}
		return importer, ocispec.Descriptor{}, err
	}}
}
