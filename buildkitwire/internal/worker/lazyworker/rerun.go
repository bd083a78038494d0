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

// watchCacheMount monitors the lazy cache mount behind one of the container's mounts.
func (s *step) watchCacheMount(m *CacheMount) {
	failed := func(cause *layer.Error) { s.stop(cause, cause.Fault != layer.ServerEnded) }
	stopFailures := s.worker.server.Watch([]string{m.Dir}, failed)
	s.addWatch(m.server, stopFailures, m.stored.Layers())
	if cause := m.failure.Load(); cause != nil { // another step's read has just failed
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
