package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/continuity/fs"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/util/disk"
)

// Adopt replaces a snapshot's FUSE mount with an extracted directory. target is the name under which Prepare created
// the snapshot. The path stays the same, because mounts that were already handed out refer to it. top is the
// snapshotter that wraps this one, and keeps a copy of the labels. The extracted files must be on disk already.
//
// The path is empty for a moment, so Adopt fails while any layer is in use. If the daemon crashes in that moment,
// FUSE is simply mounted there again.
func (s *Snapshotter) Adopt(ctx context.Context, top Labeller, target, extracted string, usage snapshots.Usage) error {
	if !s.inUse.TryLock() {
		return errors.New("a build is using the layers")
	}
	defer s.inUse.Unlock()
	s.uses.mu.Lock() // keeps unmountIfUnused from removing the directory meanwhile
	defer s.uses.mu.Unlock()
	dir, blob, err := s.findTarget(ctx, target)
	if err != nil {
		return err
	}
	if err := s.server.Unmount(dir); err != nil {
		return err
	}
	if err := errors.Join(os.RemoveAll(dir), os.MkdirAll(filepath.Dir(dir), 0o700), os.Rename(extracted, dir)); err != nil {
		return err
	}
	// The label must not reach the disk before the new name does.
	if err := errors.Join(disk.Sync(filepath.Dir(dir)), disk.Sync(filepath.Dir(filepath.Dir(dir)))); err != nil {
		return err
	}
	labels := map[string]string{usageLabel: fmt.Sprintf(usageFormat, usage.Size, usage.Inodes, blob)}
	if _, err := top.Update(ctx, snapshots.Info{Name: target, Labels: labels}, "labels"); err != nil {
		return err
	}
	s.layersByDir.Delete(dir)
	return os.RemoveAll(tarBeside(dir))
}

// Labeller is the part of a snapshotter that changes labels.
type Labeller interface {
	Update(ctx context.Context, info snapshots.Info, fieldpaths ...string) (snapshots.Info, error)
}

func (s *Snapshotter) findTarget(ctx context.Context, target string) (dir string, blob digest.Digest, err error) {
	found := 0
	err = s.walk(ctx, func(id string, info snapshots.Info) {
		if info.Labels[snapshots.LabelSnapshotRef] == target && info.Labels[layerLabel] != "" {
			dir, blob, found = s.dir(id), blobOf(info), found+1
		}
	})
	if err == nil && found != 1 {
		err = fmt.Errorf("%d snapshots are mounted as %s", found, target)
	}
	return dir, blob, err
}

// Usage implements snapshots.Snapshotter.
func (s *Snapshotter) Usage(ctx context.Context, key string) (snapshots.Usage, error) {
	dir, info, err := s.Locate(ctx, key)
	if err == nil && info.Labels[usageLabel] != "" {
		usage, _, err := parseUsageLabel(info.Labels[usageLabel])
		return usage, err
	}
	usage, err := s.Snapshotter.Usage(ctx, key)
	if err != nil || usage.Inodes > 0 || info.Labels[layerLabel] != "" {
		return usage, err
	}
	measured, err := fs.DiskUsage(ctx, dir)
	return snapshots.Usage(measured), err
}

// TarSizes returns the size of each streamed layer's tar, by blob.
func (s *Snapshotter) TarSizes(ctx context.Context) (map[digest.Digest]int64, error) {
	sizes := map[digest.Digest]int64{}
	return sizes, s.walk(ctx, func(id string, info snapshots.Info) {
		if l, _ := LayerOf(info); l.IsStreamed() {
			if tar, err := os.Stat(tarBeside(s.dir(id))); err == nil {
				sizes[l.Blob] = tar.Size()
			}
		}
	})
}
