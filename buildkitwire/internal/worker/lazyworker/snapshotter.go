package lazyworker

import (
	"context"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/cache/metadata"
	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// workerSnapshotter wraps containerd's metadata store. It keeps BuildKit's hints in memory, because storing them would
// cost a hundred database commits for nine layers.
type workerSnapshotter struct {
	bksnapshot.Snapshotter
	worker  *Worker
	store   content.InfoProvider
	records *metadata.Store
}

func (s workerSnapshotter) Prepare(ctx context.Context, key, parent string, opts ...snapshots.Opt) error {
	labels, err := snapshot.LabelsOf(opts)
	if err != nil {
		return err
	}
	target := labels[snapshots.LabelSnapshotRef]
	if target == "" {
		return s.Snapshotter.Prepare(ctx, key, parent, opts...)
	}
	return s.answer(ctx, offer{key, target, parent, compat.HintsIn(labels)})
}

// Stat hides a layer's remote label once its blob is stored. Otherwise BuildKit would ask for the source of every blob
// that it converts from this blob, and fail the export.
func (s workerSnapshotter) Stat(ctx context.Context, name string) (snapshots.Info, error) {
	info, err := s.Snapshotter.Stat(ctx, name)
	if l, _ := snapshot.LayerOf(info); l.IsLazy() {
		if _, err := s.store.Info(ctx, l.Blob); err == nil {
			delete(info.Labels, compat.RemoteLabel)
		}
	}
	return info, err
}

// Update is only ever called by BuildKit to set and to clear hints. See compat's TestAssumeHintsPrecedeEachUseOfARemoteSnapshot.
func (s workerSnapshotter) Update(_ context.Context, info snapshots.Info, _ ...string) (snapshots.Info, error) {
	s.noteHints(compat.HintsIn(info.Labels))
	return info, nil
}

// noteHints tells the location table where a blob is, and records that the hinted sessions' builds use the blob.
func (s workerSnapshotter) noteHints(hints compat.Hints) {
	if hints.Blob == "" {
		return
	}
	s.noteLocation(hints.Blob, hints)
	if described, ok := s.worker.locations.Describe(hints.Blob); ok {
		if described.HasIndex() { // a blob without an index is stored when its offer is accepted
			s.worker.locations.MarkDeferred(hints.Blob)
		}
		for _, build := range s.worker.builds.Of(hints.Sessions) {
			build.Use(s.worker.blobs.CopyAt(described.Descriptor(), nil))
		}
	}
}

func (s workerSnapshotter) noteLocation(blob digest.Digest, hints compat.Hints) {
	if name, err := reference.ParseNormalizedNamed(hints.Reference); err == nil {
		s.worker.locations.AddRepositoryByName(blob, name, hints.Sessions)
	}
}

func (s workerSnapshotter) Mounts(ctx context.Context, key string) (bksnapshot.Mountable, error) {
	mountable, err := s.guard(s.Snapshotter.Mounts(ctx, key))
	if err != nil {
		return nil, err
	}
	writer := stepOf(ctx)
	return compat.WithMountHook(mountable, func(mounts []mount.Mount) ([]mount.Mount, func(), error) {
		if writer != nil {
			writer.noteWritable(key, mounts)
			mounts = writer.withOneDevice(mounts)
		}
		// A cache mount is also mounted just to find its directory, which must not disturb a step's overlay.
		if !compat.IsCacheMount(s.records, key) && ctx.Value(listingKey{}) == nil {
			mounts = asVolatile(mounts)
		}
		return mounts, nil, nil
	}), nil
}

func (s workerSnapshotter) View(ctx context.Context, key, parent string, opts ...snapshots.Opt) (bksnapshot.Mountable, error) {
	return s.guard(s.Snapshotter.View(ctx, key, parent, opts...))
}

func (s workerSnapshotter) guard(mountable bksnapshot.Mountable, err error) (bksnapshot.Mountable, error) {
	if err != nil {
		return nil, err
	}
	// BuildKit keeps a Mountable for as long as its ref, which can outlive the FUSE server.
	return compat.WithMountHook(mountable, func(mounts []mount.Mount) ([]mount.Mount, func(), error) {
		u, release, err := s.worker.mountLowers(mounts)
		if u == nil {
			return mounts, release, err
		}
		remove := s.worker.writable.add(mounts, u)
		return mounts, func() {
			remove()
			release()
		}, nil
	}), nil
}
