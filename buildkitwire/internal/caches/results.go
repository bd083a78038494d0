package caches

import (
	"context"
	"errors"

	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
)

// Results is the storage behind the daemon's own cache keys.
type Results struct{ solver.CacheResultStorage }

// LoadRemotes passes over a step whose blobs cannot be had. BuildKit would drop all that follows it from the export too.
func (r Results) LoadRemotes(ctx context.Context, result solver.CacheResult, wanted *compression.Config, group session.Group) ([]*solver.Remote, error) {
	remotes, err := r.CacheResultStorage.LoadRemotes(ctx, result, wanted, group)
	if errors.As(err, new(notFound)) {
		return nil, nil
	}
	return remotes, err
}
