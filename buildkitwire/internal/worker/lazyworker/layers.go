package lazyworker

import (
	"context"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// OpenIndexes downloads and verifies the indexes in a chain, skipping blobs that are already stored. An error means
// that a blob is missing, corrupt or unreachable.
func (w *Worker) OpenIndexes(ctx context.Context, chain layer.Chain) error {
	var bottom, loose []layer.Layer
	for i, l := range chain {
		l = withoutProfile(l)
		switch {
		case !l.IsLazy() || w.blobs.IsStored(ctx, l.Blob):
		case i == len(bottom):
			bottom = append(bottom, l)
		default:
			loose = append(loose, l)
		}
	}
	defer w.waits.Show(ctx, chain.Has)()
	for len(bottom)+len(loose) > 0 {
		opened, err := w.server.Open(ctx, bottom, loose...)
		for _, l := range opened.Served {
			w.locations.SetTailSize(l.Blob, l.Index.TailSize)
		}
		if err != nil || opened.Declined == nil {
			return err
		}
		bottom, loose = nil, slices.Concat(bottom, loose)[len(opened.Served)+1:] // higher layers can still be lazy
	}
	return nil
}

// Reads returns which chunks steps have read of those of the given layers that builds have mounted.
func (w *Worker) Reads(ctx context.Context, layers []layer.Layer) (map[digest.Digest][]byte, error) {
	return w.server.ReadsSince(ctx, layers, 0)
}

// AwaitProfiles returns once the profiles have the reads of all steps that have ended.
func (w *Worker) AwaitProfiles() { w.profiler.Await() }

// StreamedLayer finds a blob among the streamed layers that are being served, whose tars have been verified.
func (w *Worker) StreamedLayer(blob digest.Digest) (layer.Layer, bool) {
	return w.snapshotter.StreamedLayer(blob)
}
