package snapshot

import (
	"context"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/opencontainers/go-digest"
)

// Remove implements snapshots.Snapshotter.
func (s *Snapshotter) Remove(ctx context.Context, key string) error {
	dir, info, err := s.Locate(ctx, key)
	if err == nil {
		err = s.Snapshotter.Remove(ctx, key)
	}
	if err != nil || blobOf(info) == "" {
		return err
	}
	s.layerRemoved.Store(true)
	s.layersByDir.Delete(dir)
	return s.server.Unmount(dir)
}

// Cleanup deletes the directories of removed snapshots, and their layers' chunks.
func (s *Snapshotter) Cleanup(ctx context.Context) error {
	if err := s.Snapshotter.(snapshots.Cleaner).Cleanup(ctx); err != nil || !s.layerRemoved.Swap(false) {
		return err
	}
	var blobs []digest.Digest
	err := s.Walk(ctx, func(_ context.Context, info snapshots.Info) error {
		if blob := blobOf(info); blob != "" {
			blobs = append(blobs, blob)
		}
		return nil
	})
	if err == nil {
		err = s.server.DropAllBut(ctx, blobs)
	}
	if err != nil {
		s.layerRemoved.Store(true)
	}
	return err
}
