package snapshot

import (
	"context"
	"path/filepath"
	"slices"
	"sync"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots/storage"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// Lowers are a snapshot's layers, lowest first, up to the last that FUSE serves.
type Lowers struct {
	Chain layer.Chain
	// Dirs has each layer's mount point, or "" for an extracted layer.
	Dirs []string
}

func (l *Lowers) add(top layer.Layer, dir string) {
	if top.Kind == layer.KindDirectory {
		dir = ""
	}
	l.Chain, l.Dirs = append(l.Chain, top), append(l.Dirs, dir)
}

// trimmed drops the extracted layers on top.
func (l Lowers) trimmed() Lowers {
	n := len(l.Dirs)
	for n > 0 && l.Dirs[n-1] == "" {
		n--
	}
	return Lowers{l.Chain[:n], l.Dirs[:n]}
}

// Use returns the layers that FUSE has to serve for the given mounts, which this snapshotter must have returned.
// There may be no such layers. The layers are neither unmounted nor replaced until release is called.
func (s *Snapshotter) Use(mounts []mount.Mount) (lowers Lowers, release func()) {
	s.inUse.RLock()
	for _, m := range mounts {
		for _, dir := range DirsOf(m) {
			l, isMounted := s.layersByDir.Load(dir)
			if !isMounted {
				l = layer.InDirectory(dir)
			}
			lowers.add(l, dir)
		}
		lowers = lowers.trimmed()
		if len(lowers.Chain) > 0 {
			release := s.hold(lowers.Dirs)
			return lowers, sync.OnceFunc(func() {
				release()
				s.inUse.RUnlock()
			})
		}
	}
	s.inUse.RUnlock()
	return Lowers{}, func() {}
}

// ancestry lists key and all its ancestors.
func (s *Snapshotter) ancestry(ctx context.Context, key string) (all Lowers, err error) {
	err = s.records.WithTransaction(ctx, false, func(ctx context.Context) error {
		for key != "" {
			id, info, _, err := storage.GetInfo(ctx, key)
			if err != nil {
				return err
			}
			l := layer.InDirectory(s.dir(id))
			if label := info.Labels[layerLabel]; label != "" {
				if l, err = parseLayerLabel(label); err != nil {
					return err
				}
				l.Tar = tarBeside(s.dir(id))
			}
			all.add(l, s.dir(id))
			key = info.Parent
		}
		return nil
	})
	slices.Reverse(all.Chain)
	slices.Reverse(all.Dirs)
	return all, err
}

// tarBeside returns the path of a streamed layer's tar. The tar is next to the snapshot's files, so that it is
// removed together with the snapshot.
func tarBeside(dir string) string { return filepath.Join(filepath.Dir(dir), "layer.tar") }

// withLowers mounts the FUSE layers of a snapshot and its ancestors, and keeps them mounted while it calls do.
func (s *Snapshotter) withLowers(ctx context.Context, key string, do func() ([]mount.Mount, error)) ([]mount.Mount, error) {
	release, err := s.mountLowers(ctx, key)
	defer release()
	if err != nil {
		return nil, err
	}
	return do()
}

// mountLowers returns a release that is not nil, even after an error.
func (s *Snapshotter) mountLowers(ctx context.Context, key string) (release func(), err error) {
	s.inUse.RLock()
	defer s.inUse.RUnlock()
	all, err := s.ancestry(ctx, key)
	lowers := all.trimmed()
	if err != nil || len(lowers.Chain) == 0 {
		return func() {}, err
	}
	for i, dir := range lowers.Dirs {
		if dir != "" {
			s.layersByDir.Store(dir, lowers.Chain[i])
		}
	}
	release = s.hold(lowers.Dirs)
	_, err = s.server.Mount(ctx, lowers.Chain, lowers.Dirs)
	return release, err
}

// StreamedLayer returns the mounted streamed layer with the given blob. Since it is mounted, its tar has been
// verified.
func (s *Snapshotter) StreamedLayer(blob digest.Digest) (layer.Layer, bool) {
	for dir, l := range s.layersByDir.Range {
		if l.Blob == blob && l.IsStreamed() && s.server.IsMounted(dir) {
			return l, true
		}
	}
	return layer.Layer{}, false
}
