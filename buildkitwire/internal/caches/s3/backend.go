// Package s3 is the cache backend type=s3.
package s3

import (
	"context"
	"encoding/json"

	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/origin"
)

// Backend implements caches.Backend. Stock's importer only checks the attributes.
type Backend struct{ Stock caches.Stock }

// IsLazy implements caches.Backend.
func (Backend) IsLazy() bool { return true }

// Import implements caches.Backend.
func (b Backend) Import(ctx context.Context, group session.Group, attrs map[string]string) (caches.Cache, error) {
	if _, err := b.Stock.Import(ctx, group, attrs); err != nil {
		return caches.Cache{}, err
	}
	opened, err := openBucket(ctx, attrs)
	if err != nil {
		return caches.Cache{}, err
	}
	config, layers, err := readManifest(ctx, opened)
	return caches.Cache{Importer: importer{config, layers}, Location: &origin.Location{Store: opened.store()}}, err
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

func (e exporter) WriteIndexes(ctx context.Context, remotes []*solver.Remote) error {
	indexes := storedIndexes{}
	for _, remote := range remotes {
		for _, desc := range remote.Descriptors {
			if ref, indexed := chunked.RefOf(desc); indexed {
				indexes[desc.Digest] = storedIndex{ref.TOCDigest, ref.TailSize, chunked.ProfileOf(desc)}
			}
		}
	}
	text, err := json.Marshal(indexes)
	for i := 0; err == nil && i < len(e.bucket.manifests); i++ {
		err = object{e.bucket, e.bucket.manifests[i] + indexesSuffix}.write(ctx, text)
	}
	return err
}
