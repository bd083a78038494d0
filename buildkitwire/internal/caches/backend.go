// Package caches extends BuildKit's cache backends with compression=zstd:chunked on export and, where a backend can
// read ranges of blobs, lazy layers on import. It holds the logic that all backends share. Each [Backend] has its own
// subpackage.
//
// A hit is the last point at which a missing blob can still become a miss. BuildKit's exporter silently drops a step
// whose layers it cannot find: see [Manager.LoadRef].
package caches

import (
	"context"
	"fmt"
	"strconv"

	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/locations"
)

// Backend is one type of cache. Each is run through the suite in integration/backends_suite_test.go.
type Backend interface {
	// IsLazy reports whether Import returns a Location for the cache with these attributes.
	IsLazy(attrs map[string]string) bool
	// Import opens a cache. It is not called if the daemon's layers cannot be lazy.
	Import(ctx context.Context, group session.Group, attrs map[string]string) (Cache, error)
	// Export returns the writer of a zstd:chunked cache. attrs name plain zstd as the compression. The writer may also
	// implement [IndexWriter] and [compress.Sender].
	Export(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Exporter, error)
}

// Cache is a build cache that has been opened for import.
type Cache struct {
	remotecache.Importer
	// Manifest is zero if the backend has none.
	Manifest ocispec.Descriptor
	// Location is nil if the cache's layers cannot be lazy.
	Location *locations.Location
}

// IndexWriter is an exporter whose format has no room for annotations.
type IndexWriter interface {
	// WriteIndexes stores what the annotations say. It is called after Finalize has succeeded.
	WriteIndexes(context.Context, []*solver.Remote) error
}

// Stock is one of BuildKit's unmodified backends. It is a [Backend] that is not lazy.
type Stock struct {
	Importer remotecache.ResolveCacheImporterFunc
	Exporter remotecache.ResolveCacheExporterFunc
}

// IsLazy implements Backend.
func (Stock) IsLazy(map[string]string) bool { return false }

// Import implements Backend.
func (s Stock) Import(ctx context.Context, group session.Group, attrs map[string]string) (Cache, error) {
	importer, manifest, err := s.Importer(ctx, group, attrs)
	return Cache{Importer: importer, Manifest: manifest}, err
}

// Export implements Backend.
func (s Stock) Export(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Exporter, error) {
	return s.Exporter(ctx, group, attrs)
}

// BoolAttribute returns fallback for an attribute that is not set.
func BoolAttribute(attrs map[string]string, key string, fallback bool) (bool, error) {
	text, ok := attrs[key]
	if !ok {
		return fallback, nil
	}
	value, err := strconv.ParseBool(text)
	if err != nil {
		return false, fmt.Errorf("%s=%q is neither true nor false", key, text)
	}
	return value, nil
}
