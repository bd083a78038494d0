package backend

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// Name is where imports find a cache's manifest: a tag, or an object's key.
type Name interface {
	// String is equal to the name of its snapshots.
	String() string
	// Read returns a snapshot without records if the name holds nothing, or something that is not a cache.
	Read(context.Context) (sharedcache.Snapshot, error)
	// Commit makes the manifest the one that imports find, and returns the new version. The store must have the config and
	// all listed blobs. Unless over is nil, Commit fails with [ErrMoved] if the name has another version.
	Commit(ctx context.Context, listing Listing, manifest Document, over *string) (version string, _ error)
}

// ErrMoved means that another export has written to the name since it was read.
var ErrMoved = errors.New("another export has changed the cache")

// Unguarded is a Name whose Commit checks the version and writes in two steps, so that two exports can both pass the check.
type Unguarded interface {
	// Announce lets other exports notice this one. It must have returned before the first Commit.
	Announce(context.Context)
	// HasCompany is for after a Commit. It is false only if no other export can be between its check and its write.
	HasCompany(context.Context) bool
	// Version is cheaper than Read. Some registries count each download of a manifest against a limit.
	Version(context.Context) (string, error)
}

// Pause waits for one to one and a half times the duration, so that exports which have met do not meet again.
func Pause(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration + time.Duration(rand.Float64()*float64(duration/2))):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
