package toplayer

import (
	"context"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/executor"
	bksnapshot "github.com/moby/buildkit/snapshot"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// Source is one of a step's mounts. It must be the same for each start of the step, because BuildKit asks the
// snapshotter only once.
type Source struct {
	executor.Mountable
	// HasOwnSnapshot is set if the step can write to the mount.
	HasOwnSnapshot bool
	// Top may be nil. It must not change while the step runs.
	Top *Layer
}

// sourceKey passes a Source to the snapshotter. BuildKit mounts a writable snapshot itself, before the executor sees it.
type sourceKey struct{}

// Mount adds the top layer.
func (s *Source) Mount(ctx context.Context, readonly bool) (executor.MountableRef, error) {
	if s.HasOwnSnapshot {
		return s.Mountable.Mount(context.WithValue(ctx, sourceKey{}, s), readonly)
	}
	stock, err := s.Mountable.Mount(ctx, readonly)
	if err != nil {
		return nil, err
	}
	return compat.WithMountHook(stock, s.addTop), nil
}

func (s *Source) addTop(mounts []mount.Mount) ([]mount.Mount, func(), error) {
	if s.Top == nil {
		return mounts, nil, nil
	}
	base := mounts[0]
	lowers := "lowerdir=" + s.Top.files() + ":" + strings.Join(lowersOf(base), ":")
	if base.Type != "overlay" {
		return []mount.Mount{overlayOf(lowers, "ro")}, nil, nil
	}
	base.Options = slices.Clone(base.Options)
	for i, option := range base.Options {
		if strings.HasPrefix(option, "lowerdir=") {
			base.Options[i] = lowers
		}
	}
	return []mount.Mount{base}, nil, nil
}

// Snapshotter returns the snapshotter that a worker needs for a Source to which a step can write.
func Snapshotter(stock bksnapshot.Snapshotter) bksnapshot.Snapshotter { return snapshotter{stock} }

type snapshotter struct{ bksnapshot.Snapshotter }

func (s snapshotter) Mounts(ctx context.Context, key string) (bksnapshot.Mountable, error) {
	stock, err := s.Snapshotter.Mounts(ctx, key)
	source, isForSource := ctx.Value(sourceKey{}).(*Source)
	if err != nil || !isForSource {
		return stock, err
	}
	return compat.WithMountHook(stock, source.addTop), nil
}
