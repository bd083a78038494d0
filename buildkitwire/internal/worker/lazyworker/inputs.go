package lazyworker

import (
	"context"

	"github.com/containerd/containerd/v2/core/mount"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

type listingKey struct{}

// ForListing marks a request for a snapshot's mounts that only wants their layers. Preparing those mounts as volatile
// would remove the kernel's marker while the step's own overlay is being mounted.
func ForListing(ctx context.Context) context.Context {
	return context.WithValue(ctx, listingKey{}, true)
}

// LazyInputs returns how many of a mount's lowest layers to list with list, which asks the FUSE server instead of
// walking them. names has the layers' snapshots, lowest first. Call release afterwards.
func (w *Worker) LazyInputs(mounts []mount.Mount, names []string) (
	count int, list func(context.Context) (*inputs.File, error), release func(),
) {
	lowers, release := w.snapshotter.Use(mounts)
	return len(lowers.Chain), func(ctx context.Context) (*inputs.File, error) {
		var tree inputs.Builder
		request := protocol.FilesRequest{Chain: lowers.Chain, Selection: protocol.Selection{Path: "/"}}
		err := w.server.ListFiles(ctx, request, func(f protocol.ListedFile) {
			tree.Add(f.Path, inputs.File{Type: f.Mode & unix.S_IFMT, Time: f.ModTime, Target: f.Target, Layer: names[f.Layer]})
		})
		if err != nil {
			return nil, readFailed(err)
		}
		return tree.Tree(), nil
	}, release
}
