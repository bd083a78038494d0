package proxyplugin

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

// readFailedMarker is the file that marks a snapshot under which a read has failed. A marked snapshot is never
// mounted or committed again. The marker is needed because a command can ignore EIO and exit with 0, and a
// snapshotter behind a socket cannot fail the step.
const readFailedMarker = "read-failed"

func markerBeside(dir string) string { return filepath.Join(filepath.Dir(dir), readFailedMarker) }

// watch follows one active snapshot that has lazy layers.
type watch struct {
	dir  string
	stop func()
	// isMarked is set while the snapshot is marked as mounted. It is guarded by the snapshotter's marking.
	isMarked bool
}

// watch marks an active snapshot if a read from one of its lazy layers fails, until unwatch is called.
func (s *Snapshotter) watch(ctx context.Context, key string, mounts []mount.Mount) {
	lowers, release := s.Use(mounts)
	release()
	dir, _, err := s.Locate(ctx, key)
	if len(lowers.Chain) == 0 || err != nil {
		return
	}
	stop := s.server.Watch(lowers.Dirs, func(cause *layer.Error) {
		if !mountedOverlays()(dir) { // the step has finished
			return
		}
		// Sync the marker, or a power cut could leave the step's result without it.
		err := os.WriteFile(markerBeside(dir), []byte(cause.Error()), 0o600)
		if err := errors.Join(err, disk.Sync(filepath.Dir(dir))); err != nil {
			logrus.WithError(err).Fatalf("could not mark a snapshot under which a read failed: %v", cause)
		}
	})
	if _, watched := s.watches.LoadOrStore(key, &watch{dir: dir, stop: stop}); watched {
		stop()
	}
}

func (s *Snapshotter) unwatch(key string) {
	if w, watched := s.watches.LoadAndDelete(key); watched {
		w.stop()
	}
}

func (s *Snapshotter) checkNoReadFailed(ctx context.Context, key string) error {
	s.server.AwaitDeathReport()
	dir, _, err := s.Locate(ctx, key)
	if err != nil {
		return err
	}
	cause, err := os.ReadFile(markerBeside(dir))
	if errors.Is(err, os.ErrNotExist) {
		if !s.wasLeftMounted(dir) {
			return nil
		}
		cause, err = []byte("the snapshotter was killed"), nil
	}
	mark := fmt.Errorf("reading a lazy layer failed while this snapshot was written: %s; remove it with `buildctl prune`", cause)
	return errors.Join(mark, err)
}
