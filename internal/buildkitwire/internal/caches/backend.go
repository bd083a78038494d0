// Package caches is BuildKit's cache backends, plus compression=zstd:chunked on
// export and, for registry, local and s3, lazy layers on import.
//
// A hit is the last point at which a missing blob can still become a miss. BuildKit's
// exporter silently drops a step whose layers it cannot find: see [Worker].
package caches

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/syncmap"
)

// Layers is the worker's side of a cache.
type Layers interface {
	// OpenIndexes fetches and verifies the indexes in a chain.
	OpenIndexes(context.Context, mountserver.Chain) error
	// Profiles returns what builds have read of those layers that they mounted.
	Profiles(context.Context, []mountserver.Layer) (map[digest.Digest]fetch.Profile, error)
}

// Backend resolves cache importers and exporters.
type Backend struct {
	Sessions   *session.Manager
	Registries *blobs.Registries
	Catalog    *blobs.Catalog
	Builds     *builds.Tracker
	Store      content.Store
	// UpgradeZstd takes compression=zstd for zstd:chunked, on the backends that are lazy.
	UpgradeZstd bool
	// Layers is nil if layers cannot be lazy, and NotLazy then says why.
	Layers  Layers
	NotLazy error

	anticipated syncmap.Map[anticipation, func() (*download, error)]
}

// isOff reports whether layers cannot be lazy, and says so in the build's progress.
func (b *Backend) isOff(ctx context.Context) bool {
	if b.Layers == nil {
		_ = progress.OneOff(ctx, fmt.Sprintf("lazylayer: lazy layers are off: %v", b.NotLazy))(nil)
	}
	return b.Layers == nil
}

func parseRepository(attrs map[string]string) (blobs.Repository, error) {
	if attrs["ref"] == "" {
		return blobs.Repository{}, errors.New("missing ref")
	}
	name, err := reference.ParseNormalizedNamed(attrs["ref"])
	if err != nil {
		return blobs.Repository{}, fmt.Errorf("ref %q: %w", attrs["ref"], err)
	}
	insecure, err := boolAttribute(attrs, "registry.insecure", false)
	return blobs.Repository{Name: reference.TagNameOnly(name), Insecure: insecure}, err
}

func boolAttribute(attrs map[string]string, key string, fallback bool) (bool, error) {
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
