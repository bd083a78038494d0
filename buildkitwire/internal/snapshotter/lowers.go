package snapshotter

import (
	"context"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots/storage"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
)

// Lowers are the lazy layers under a snapshot, lowest first, with their directories.
type Lowers struct {
	Chain mountserver.Chain
	Dirs  []string
}

// LowersOf returns the lazy layers in mounts that this snapshotter has handed out.
func (s *Snapshotter) LowersOf(mounts []mount.Mount) (Lowers, bool) {
	for _, m := range mounts {
		topFirst := []string{m.Source}
		for _, option := range m.Options {
			if dirs, ok := strings.CutPrefix(option, "lowerdir="); ok {
				topFirst = strings.Split(dirs, ":")
			}
		}
		for _, dir := range topFirst {
			if lowers, ok := s.lowersByDir.Load(dir); ok {
				return lowers.(Lowers), true
			}
		}
	}
	return Lowers{}, false
}

// lazyLowers lists the lazy snapshots among key and its ancestors.
func (s *Snapshotter) lazyLowers(ctx context.Context, key string) (lowers Lowers, allLazy bool, err error) {
	allLazy = true
	err = s.records.WithTransaction(ctx, false, func(ctx context.Context) error {
		for key != "" {
			id, info, _, err := storage.GetInfo(ctx, key)
			if err != nil {
				return err
			}
			key = info.Parent
			if info.Labels[layerLabel] == "" {
				allLazy = false
				continue
			}
			layer, err := parseLayerLabel(info.Labels[layerLabel])
			if err != nil {
				return err
			}
			lowers.Chain, lowers.Dirs = append(lowers.Chain, layer), append(lowers.Dirs, s.dir(id))
		}
		return nil
	})
	slices.Reverse(lowers.Chain)
	slices.Reverse(lowers.Dirs)
	return lowers, allLazy, err
}

func (s *Snapshotter) mountLowers(ctx context.Context, key string) error {
	lowers, _, err := s.lazyLowers(ctx, key)
	if err != nil || len(lowers.Chain) == 0 {
		return err
	}
	s.lowersByDir.Store(lowers.Dirs[len(lowers.Dirs)-1], lowers)
	_, err = s.server.Mount(ctx, lowers.Chain, lowers.Dirs)
	return err
}
