package lazyworker

import (
	"context"

	"github.com/containerd/containerd/v2/core/mount"

	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// use is a set of lazy layers, and the instance of the FUSE server that serves them.
type use struct {
	snapshot.Lowers
	server mountclient.Instance
}

// mountLowers ensures that the FUSE layers in mounts are served until release is called. It returns nil if there are no
// such layers, and on an error.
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
