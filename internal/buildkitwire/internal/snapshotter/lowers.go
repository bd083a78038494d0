package snapshotter

import (
	"context"
	"path/filepath"
	"slices"
	"sync"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots/storage"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/overlays"
)

// Lowers are a snapshot's layers, lowest first, up to the last that FUSE serves.
type Lowers struct {
	Chain mountserver.Chain
	// Dirs has each layer's mount point, and is empty for an extracted one.
	Dirs []string
}

func (l *Lowers) add(layer mountserver.Layer, dir string) {
	if layer.Extracted != "" {
		dir = ""
	}
	l.Chain, l.Dirs = append(l.Chain, layer), append(l.Dirs, dir)
}

// trimmed drops the extracted layers on top.
func (l Lowers) trimmed() Lowers {
	n := len(l.Dirs)
	for n > 0 && l.Dirs[n-1] == "" {
		n--
	}
	return Lowers{l.Chain[:n], l.Dirs[:n]}
}

// Use returns the layers that FUSE has to serve for mounts that this snapshotter
// has handed out, which may be none. They stay what they are until release.
func (s *Snapshotter) Use(mounts []mount.Mount) (lowers Lowers, release func()) {
	s.inUse.RLock()
	for _, m := range mounts {
		topFirst := overlays.Lowers(m)
		if topFirst == nil {
			topFirst = []string{m.Source}
		}
		for _, dir := range slices.Backward(topFirst) {
			layer, isMounted := s.layersByDir.Load(dir)
			if !isMounted {
				layer = mountserver.Layer{Extracted: dir}
			}
			lowers.add(layer, dir)
		}
		if lowers = lowers.trimmed(); len(lowers.Chain) > 0 {
			return lowers, sync.OnceFunc(s.inUse.RUnlock)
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
			layer := mountserver.Layer{Extracted: s.dir(id)}
			if label := info.Labels[layerLabel]; label != "" {
				if layer, err = parseLayerLabel(label); err != nil {
					return err
				}
				layer.Tar = tarBeside(s.dir(id))
			}
			all.add(layer, s.dir(id))
			key = info.Parent
		}
		return nil
	})
	slices.Reverse(all.Chain)
	slices.Reverse(all.Dirs)
	return all, err
}

// tarBeside is where a streamed layer is kept, so that it goes with its snapshot.
func tarBeside(dir string) string { return filepath.Join(filepath.Dir(dir), "layer.tar") }

func (s *Snapshotter) mountLowers(ctx context.Context, key string) error {
	s.inUse.RLock()
	defer s.inUse.RUnlock()
	all, err := s.ancestry(ctx, key)
	lowers := all.trimmed()
	if err != nil || len(lowers.Chain) == 0 {
		return err
	}
	for i, dir := range lowers.Dirs {
		if dir != "" {
			s.layersByDir.Store(dir, lowers.Chain[i])
		}
	}
	_, err = s.server.Mount(ctx, lowers.Chain, lowers.Dirs)
	return err
}

// TarOf returns where a streamed blob's tar is, if it is being served and so has been verified.
func (s *Snapshotter) TarOf(blob digest.Digest) string {
	for dir, layer := range s.layersByDir.Range {
		if layer.Blob == blob && layer.IsStreamed() && s.server.IsMounted(dir) {
			return layer.Tar
		}
	}
	return ""
}
