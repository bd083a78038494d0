// Package backend says what the importer and the exporter need from a type of cache. Each type has a subpackage, which
// only stores and fetches bytes, in the same format as stock. It decides nothing about what a cache holds.
package backend

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/estargz"
	"github.com/moby/buildkit/util/progress"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// Backend is one type of cache. Each is run through the suite in integration/backends_suite_test.go.
type Backend interface {
	// Import opens a cache for reading. lazily is false if the daemon's layers cannot be lazy.
	Import(ctx context.Context, group session.Group, attrs map[string]string, lazily bool) (Cache, error)
	// Export opens a cache for writing. It ignores the attributes for compression.
	Export(ctx context.Context, group session.Group, attrs map[string]string) (Target, error)
}

// ErrLeftToStock means that BuildKit's own importer or exporter must open the cache.
var ErrLeftToStock = errors.New("the cache is left to stock")

// Cache is a cache that has been opened for reading.
type Cache struct {
	remotecache.Importer
	// Manifest is zero if the backend has none.
	Manifest ocispec.Descriptor
	// Location is where the cache's blobs can be read in ranges.
	Location *locations.Location
	// Snapshots has the preferred one first. An export to the same name need not read it again.
	Snapshots []sharedcache.Snapshot
}

// Provider lets BuildKit read the blobs of a cache that is not in a registry. BuildKit's own providers lack
// SnapshotLabels, and its provider for a type=local cache causes every layer to be extracted at the hit.
type Provider struct {
	Blobs    *blobs.Reader
	Location *locations.Location
}

var _ compat.HintingProvider = Provider{}

// ReaderAt implements content.Provider.
func (p Provider) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	return p.Blobs.CopyAt(desc, p.Location).ReaderAt(ctx, desc)
}

// SnapshotLabels tells our snapshotter which blob a layer is.
func (Provider) SnapshotLabels(chain []ocispec.Descriptor, i int) map[string]string {
	return estargz.SnapshotLabels("", chain, i)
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

// Warn writes to the build's progress, and to the log.
func Warn(ctx context.Context, what string, cause error) {
	line := fmt.Sprintf("lazylayer: %s: %.400q", what, cause.Error())
	bklog.G(ctx).Warn(line)
	_ = progress.OneOff(ctx, line)(nil)
}
