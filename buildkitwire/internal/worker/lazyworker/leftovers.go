package lazyworker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// clearLeftovers stops the containers that a killed daemon left, and removes their mounts, which BuildKit does not do.
// They would keep snapshots and dead FUSE mounts in use. runtime is empty for runc.
func clearLeftovers(ctx context.Context, root, runtime string) error {
	asNamed := compat.WorkerDir(root, compat.SnapshotterName)
	worker, err := filepath.EvalSymlinks(asNamed)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	executor := compat.BundlesDir(worker)
	entries, _ := os.ReadDir(executor) // the daemon may have been killed before creating the directory
	bundles := slices.DeleteFunc(entries, func(entry os.DirEntry) bool { return !entry.IsDir() })
	for _, bundle := range bundles {
		deleteContainer(ctx, runtime, bundle.Name())
	}
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		isOverlay := m.FSType == "overlay" && strings.Contains(m.VFSOptions, "dir="+asNamed+"/")
		return !isOverlay && !strings.HasPrefix(m.Mountpoint, executor+"/"), false
	})
	for _, m := range slices.Backward(mounts) {
		if failure := unix.Unmount(m.Mountpoint, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); failure != nil {
			err = errors.Join(err, fmt.Errorf("unmounting %s: %w", m.Mountpoint, failure))
		}
	}
	for i := 0; err == nil && i < len(bundles); i++ { // stop after an error, so as never to delete through a mount
		err = os.RemoveAll(filepath.Join(executor, bundles[i].Name()))
	}
	if err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(filepath.Join(root, cacheMountsDir)), os.RemoveAll(filepath.Join(root, markersDir)))
}

// deleteContainer ignores failure: the step may never have started, or have ended.
func deleteContainer(ctx context.Context, runtime, id string) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	for _, candidate := range []string{runtime, "buildkit-runc", "runc"} {
		if path, err := exec.LookPath(candidate); err == nil {
			_ = exec.CommandContext(ctx, path, "delete", "--force", "--", id).Run()
			return
		}
	}
}
