package lazyworker

import (
	"context"
	"errors"

	"github.com/containerd/containerd/v2/core/mount"
	bksnapshot "github.com/moby/buildkit/snapshot"

	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// use is a set of lazy layers, as one life of the FUSE server serves them.
type use struct {
	snapshot.Lowers
	server mountclient.Instance
}

// mountLowers makes sure that FUSE serves those layers in mounts that need it,
// until release. It returns nil if there are none, and on an error.
func (w *Worker) mountLowers(mounts []mount.Mount) (_ *use, release func(), _ error) {
	lowers, release := w.snapshotter.Use(mounts)
	if len(lowers.Chain) == 0 {
		return nil, release, nil
	}
	server, err := w.server.Mount(context.Background(), lowers.Chain, lowers.Dirs)
	if err != nil {
		release()
		return nil, release, err
	}
	return &use{lowers, server}, release, nil
}

// hookedMountable passes its mounts through hook whenever it yields them, and calls released when they are released.
type hookedMountable struct {
	bksnapshot.Mountable
	hook func([]mount.Mount) (_ []mount.Mount, released func(), _ error)
}

func (m hookedMountable) Mount() ([]mount.Mount, func() error, error) {
	mounts, release, err := m.Mountable.Mount()
	if err != nil {
		return nil, nil, err
	}
	if release == nil {
		release = func() error { return nil }
	}
	mounts, released, err := m.hook(mounts)
	if err != nil {
		return nil, nil, errors.Join(err, release())
	}
	return mounts, func() error {
		released()
		return release()
	}, nil
}
