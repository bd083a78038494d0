package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/core/snapshots/storage"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
)

// Adopt puts an extracted directory in the place of the FUSE mount of the
// snapshot that Prepare made as target. The path stays, since mounts that were
// handed out name it. top is the snapshotter above this one, which keeps a copy
// of the labels.
//
// For a moment the path is empty, so Adopt refuses while any layer is in use.
// After a crash in that moment, FUSE is simply mounted there again.
func (s *Snapshotter) Adopt(ctx context.Context, top Labeller, target, extracted string, usage snapshots.Usage) error {
	if !s.inUse.TryLock() {
		return errors.New("a build is using the layers")
	}
	defer s.inUse.Unlock()
	s.uses.mu.Lock() // or the mount could be taken for unused meanwhile, and the directory removed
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
	err = s.records.WithTransaction(ctx, false, func(ctx context.Context) error {
		var keys []string
		err := storage.WalkInfo(ctx, func(_ context.Context, info snapshots.Info) error {
			if info.Labels[snapshots.LabelSnapshotRef] == target && info.Labels[layerLabel] != "" {
				keys = append(keys, info.Name)
			}
			return nil
		})
		if err != nil || len(keys) != 1 {
			return errors.Join(fmt.Errorf("%d snapshots are mounted as %s", len(keys), target), err)
		}
		id, info, _, err := storage.GetInfo(ctx, keys[0])
		dir, blob = s.dir(id), blobOf(info)
		return err
	})
	return dir, blob, err
}

// Usage implements snapshots.Snapshotter.
func (s *Snapshotter) Usage(ctx context.Context, key string) (snapshots.Usage, error) {
	if info, err := s.Stat(ctx, key); err == nil && info.Labels[usageLabel] != "" {
		usage, _, err := parseUsageLabel(info.Labels[usageLabel])
		return usage, err
	}
	return s.Snapshotter.Usage(ctx, key)
}

// TarSizes returns, by blob, the room that the tars of streamed layers take.
func (s *Snapshotter) TarSizes(ctx context.Context) (map[digest.Digest]int64, error) {
	sizes := map[digest.Digest]int64{}
	err := s.records.WithTransaction(ctx, false, func(ctx context.Context) error {
		return storage.WalkInfo(ctx, func(ctx context.Context, info snapshots.Info) error {
			l, _ := LayerOf(info)
			if !l.IsStreamed() {
				return nil
			}
			id, _, _, err := storage.GetInfo(ctx, info.Name)
			if tar, missing := os.Stat(tarBeside(s.dir(id))); missing == nil {
				sizes[l.Blob] = tar.Size()
			}
			return err
		})
	})
	if errdefs.IsNotFound(err) { // there is no snapshot yet
		err = nil
	}
	return sizes, err
}
