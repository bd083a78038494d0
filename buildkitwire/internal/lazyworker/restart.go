package lazyworker

import (
	"context"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/snapshotter"
)

// startingStore claims to have the blobs of mounted layers while BuildKit loads its
// records. It would otherwise delete each, with every step that was built on it.
type startingStore struct {
	content.Store
	claimed atomic.Pointer[map[digest.Digest]bool] // nil once the worker has started
}

func (s *startingStore) claimLayersOf(ctx context.Context, all *snapshotter.Snapshotter) error {
	blobs := map[digest.Digest]bool{}
	s.claimed.Store(&blobs)
	err := all.Walk(ctx, func(_ context.Context, info snapshots.Info) error {
		if layer, mounted := snapshotter.LayerOf(info); mounted {
			blobs[layer.Blob] = true
		}
		return nil
	})
	if errdefs.IsNotFound(err) { // there has never been a snapshot
		return nil
	}
	return err
}

func (s *startingStore) Info(ctx context.Context, blob digest.Digest) (content.Info, error) {
	if claimed := s.claimed.Load(); claimed != nil && (*claimed)[blob] {
		return content.Info{Digest: blob}, nil
	}
	return s.Store.Info(ctx, blob)
}
