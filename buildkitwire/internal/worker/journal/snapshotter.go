package journal

import (
	"context"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/moby/buildkit/cache/metadata"
	bksnapshot "github.com/moby/buildkit/snapshot"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// Track returns a snapshotter that enters each snapshot in the journal when it is created or mounted for writing.
// Whoever writes to a cache mount, or to a snapshot that is not mounted, must call [Journal.Begin].
func (j *Journal) Track(stock bksnapshot.Snapshotter, records *metadata.Store) bksnapshot.Snapshotter {
	return snapshotter{stock, j, records}
}

type snapshotter struct {
	bksnapshot.Snapshotter
	journal *Journal
	records *metadata.Store
}

// Prepare can enter the snapshot last, because no record refers to it yet. A lazy layer has no files and is never
// entered: for such a layer, Prepare returns ErrAlreadyExists.
func (s snapshotter) Prepare(ctx context.Context, key, parent string, opts ...snapshots.Opt) error {
	if err := s.Snapshotter.Prepare(ctx, key, parent, opts...); err != nil {
		return err
	}
	end, err := s.journal.Begin(key)
	if err == nil {
		end()
	}
	return err
}

// Commit gives the snapshot a new name, which must be in the journal for as long as the old one would be.
func (s snapshotter) Commit(ctx context.Context, name, key string, opts ...snapshots.Opt) error {
	if s.journal.has(key) {
		end, err := s.journal.Begin(name)
		if err != nil {
			return err
		}
		defer end()
	}
	return s.Snapshotter.Commit(ctx, name, key, opts...)
}

func (s snapshotter) Mounts(ctx context.Context, key string) (bksnapshot.Mountable, error) {
	info, err := s.Stat(ctx, key)
	if err != nil {
		return nil, err
	}
	stock, err := s.Snapshotter.Mounts(ctx, key)
	if err != nil || info.Kind != snapshots.KindActive {
		return stock, err
	}
	return compat.WithMountHook(stock, func(mounts []mount.Mount) ([]mount.Mount, func(), error) {
		// A step's result stays an active snapshot until something is built on it, but BuildKit only reads it.
		if compat.IsCacheMount(s.records, key) || compat.IsCommitted(s.records, key) {
			return mounts, nil, nil
		}
		written, err := s.journal.Begin(key)
		return mounts, written, err
	}), nil
}
