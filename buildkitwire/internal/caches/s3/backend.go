// Package s3 is the cache backend type=s3.
package s3

import (
	"context"
	"encoding/json"
	"maps"
	"time"

	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches/objects"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// Backend implements caches.Backend. It uses stock's importer only to validate the attributes.
type Backend struct {
	Stock caches.Stock
	Blobs *blobs.Reader
}

// IsLazy implements caches.Backend.
func (Backend) IsLazy(map[string]string) bool { return true }

// Import implements caches.Backend.
func (b Backend) Import(ctx context.Context, group session.Group, attrs map[string]string) (caches.Cache, error) {
	if _, err := b.Stock.Import(ctx, group, attrs); err != nil {
		return caches.Cache{}, err
	}
	opened, err := openBucket(ctx, attrs)
	if err != nil {
		return caches.Cache{}, err
	}
	location := &locations.Location{Store: opened.store(), Sessions: session.AllSessionIDs(group)}
	manifest, err := readManifest(ctx, object{opened, opened.manifests[0]})
	importer := objects.Importer{Manifests: []objects.Manifest{manifest}, Provider: caches.StoreProvider{Blobs: b.Blobs, Location: location}}
	return caches.Cache{Importer: importer, Location: location}, err
}

// Plain returns a replacement for stock's importer, for a daemon whose layers cannot be lazy. Unlike stock's, it
// gives the layers their annotations.
func (b Backend) Plain() caches.Stock {
	importer := func(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Importer, ocispec.Descriptor, error) {
		opened, err := b.Import(ctx, group, attrs)
		return opened.Importer, opened.Manifest, err
	}
	return caches.Stock{Importer: importer, Exporter: b.Stock.Exporter}
}

// Export implements caches.Backend.
func (b Backend) Export(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Exporter, error) {
	writer, err := b.Stock.Export(ctx, group, attrs)
	if err != nil {
		return nil, err
	}
	opened, err := openBucket(ctx, attrs)
	return exporter{writer, opened}, err
}

type exporter struct {
	remotecache.Exporter
	bucket *bucket
}

var _ caches.IndexWriter = exporter{}

// WriteIndexes stores the indexes next to each manifest. It continues even if the build is cancelled, because the
// manifest has already been written.
func (e exporter) WriteIndexes(ctx context.Context, remotes []*solver.Remote) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	own := objects.Indexes{}
	for _, remote := range remotes {
		own.Add(remote.Descriptors...)
	}
	var writes errgroup.Group
	for _, manifest := range e.bucket.manifests {
		writes.Go(func() error {
			// Keep the index entries of the current manifest too, because another export may have replaced our
			// manifest.
			current, _ := readManifest(ctx, object{e.bucket, manifest})
			all := maps.Clone(own)
			for _, listed := range current.Layers {
				if _, isOwn := own[listed.Blob]; !isOwn && current.Indexes[listed.Blob].TOCDigest != "" {
					all[listed.Blob] = current.Indexes[listed.Blob]
				}
			}
			text, _ := json.Marshal(all) // encoding this type cannot fail
			return object{e.bucket, manifest + indexesSuffix}.write(ctx, text)
		})
	}
	return writes.Wait()
}
