package proxyplugin

// If the snapshotter is killed, its client's steps go on without their lazy layers, and nothing is left to mark their
// snapshots. So a snapshot has a marker for as long as an overlay on it is mounted, which a later snapshotter refuses.

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/util/disk"
)

// mountedMarkerBeside returns the path of the marker. It holds the kernel's boot ID and the ID of the snapshotter's run.
func mountedMarkerBeside(dir string) string { return filepath.Join(filepath.Dir(dir), "mounted") }

// wasLeftMounted reports whether an earlier snapshotter ended under a step. After a reboot, the step has ended too.
func (s *Snapshotter) wasLeftMounted(dir string) bool {
	text, _ := os.ReadFile(mountedMarkerBeside(dir))
	boot, run, _ := strings.Cut(string(text), " ")
	return boot == disk.BootID() && run != "" && run != s.runID
}

// followMounts updates the markers whenever the mount table changes, until the snapshotter is closed.
func (s *Snapshotter) followMounts() error {
	table, err := unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("opening the mount table", err)
	}
	go func() {
		defer unix.Close(table)
		const timeout = 1000 // milliseconds
		for s.background.Err() == nil {
			if changed, _ := unix.Poll([]unix.PollFd{{Fd: int32(table), Events: unix.POLLPRI}}, timeout); changed > 0 {
				s.updateMountedMarkers()
			}
		}
	}()
	return nil
}

func (s *Snapshotter) updateMountedMarkers() {
	s.marking.Lock()
	defer s.marking.Unlock()
	mayBeMounted := mountedOverlays()
	for _, w := range s.watches.Range {
		var err error
		isMounted := mayBeMounted(w.dir)
		if isMounted && !w.isMarked {
			err = os.WriteFile(mountedMarkerBeside(w.dir), []byte(disk.BootID()+" "+s.runID), 0o600)
		} else if !isMounted && w.isMarked {
			err = os.Remove(mountedMarkerBeside(w.dir))
		}
		if err == nil {
			w.isMarked = isMounted
		} else if !errors.Is(err, os.ErrNotExist) {
			logrus.Warnf("noting whether a snapshot is mounted: %v", err)
		}
	}
}

// mountedOverlays returns a function that reports whether an overlay may be using an upper directory. It compares only
// the end of the path, because the kernel escapes some characters in the rest.
func mountedOverlays() func(upperDir string) bool {
	overlays, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("overlay"))
	return func(upperDir string) bool {
		end := "/" + filepath.Base(filepath.Dir(upperDir)) + "/" + filepath.Base(upperDir)
		return err != nil || slices.ContainsFunc(overlays, func(overlay *mountinfo.Info) bool {
			return slices.ContainsFunc(strings.Split(overlay.VFSOptions, ","), func(option string) bool {
				return strings.HasPrefix(option, "upperdir=") && strings.HasSuffix(option, end)
			})
		})
	}
}
