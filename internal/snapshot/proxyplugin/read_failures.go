package proxyplugin

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/sys/mountinfo"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

// readFailedMarker is the file that marks a snapshot under which a read has failed. A marked snapshot is never
// mounted or committed again. The marker is needed because a command can ignore EIO and exit with 0, and a
// snapshotter behind a socket cannot fail the step.
const readFailedMarker = "read-failed"

func markerBeside(dir string) string { return filepath.Join(filepath.Dir(dir), readFailedMarker) }

// watch marks an active snapshot if a read from one of its lazy layers fails, until unwatch is called.
func (s *Snapshotter) watch(ctx context.Context, key string, mounts []mount.Mount) {
	lowers, release := s.Use(mounts)
	release()
	dir, err := s.DirOf(ctx, key)
	if len(lowers.Chain) == 0 || err != nil {
		return
	}
	stop := s.server.Watch(lowers.Dirs, func(cause *layer.Error) {
		if !mayBeMounted(dir) {
			return
		}
		// Sync the marker, or a power cut could leave the step's result without it.
		err := os.WriteFile(markerBeside(dir), []byte(cause.Error()), 0o600)
		if err := errors.Join(err, disk.Sync(filepath.Dir(dir))); err != nil {
			logrus.WithError(err).Fatalf("could not mark a snapshot under which a read failed: %v", cause)
		}
	})
	if _, watched := s.watches.LoadOrStore(key, stop); watched {
		stop()
	}
}

func (s *Snapshotter) unwatch(key string) {
	if stop, watched := s.watches.LoadAndDelete(key); watched {
		stop()
	}
}

// mayBeMounted reports whether an overlay may still be using upperDir, so that the result of a finished step is not
// marked. It compares only the end of the path, because the kernel escapes some characters in the rest.
func mayBeMounted(upperDir string) bool {
	end := "/" + filepath.Base(filepath.Dir(upperDir)) + "/" + filepath.Base(upperDir)
	overlays, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("overlay"))
	return err != nil || slices.ContainsFunc(overlays, func(overlay *mountinfo.Info) bool {
		return slices.ContainsFunc(strings.Split(overlay.VFSOptions, ","), func(option string) bool {
			return strings.HasPrefix(option, "upperdir=") && strings.HasSuffix(option, end)
		})
	})
}

func (s *Snapshotter) checkNoReadFailed(ctx context.Context, key string) error {
	s.server.AwaitDeathReport()
	dir, err := s.DirOf(ctx, key)
	if err != nil {
		return err
	}
	cause, err := os.ReadFile(markerBeside(dir))
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return errors.Join(fmt.Errorf("reading a lazy layer failed while this snapshot was written: %s; remove it with `buildctl prune`", cause), err)
}
