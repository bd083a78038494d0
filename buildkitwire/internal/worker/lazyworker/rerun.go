package lazyworker

// A cache mount is only a speed-up. If a read from a stored cache mount fails, the step runs again without it.

import (
	"maps"
	"slices"

	"github.com/containerd/containerd/v2/core/mount"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/snapshot"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

// watchOverlay monitors the stored cache mount behind one of the container's mounts.
func (s *step) watchOverlay(o *Overlay) {
	failed := func(cause *layer.Error) { s.stop(cause, cause.Fault != layer.ServerEnded) }
	stopFailures := s.worker.server.Watch([]string{o.of.lower()}, failed)
	s.addWatch(o.server, stopFailures, o.of.stored.Layers())
	if cause := o.failure.Load(); cause != nil { // another step's read has just failed
		failed(cause)
	}
}

// noteWritable is called when a snapshot is first mounted for the step to write to.
func (s *step) noteWritable(name string, mounts []mount.Mount) {
	if !compat.IsCacheMount(s.worker.MetadataStore, name) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.written[snapshot.UpperDir(mounts[0])] = true
	}
}

// undoWrites empties the writable snapshots that were created for this step.
func (s *step) undoWrites() error {
	s.mu.Lock()
	dirs := slices.Collect(maps.Keys(s.written))
	s.mu.Unlock()
	for _, dir := range dirs {
		if err := disk.Empty(dir); err != nil {
			return err
		}
	}
	return nil
}
