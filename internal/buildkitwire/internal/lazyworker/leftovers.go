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

	"github.com/containerd/containerd/v2/core/leases"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// ClearLeftovers ends the steps of a daemon that was killed, and removes their mounts, as
// BuildKit does not. They hold snapshots and dead FUSE mounts. runtime is empty for runc.
func (l *Layers) ClearLeftovers(ctx context.Context, runtime string) error {
	asNamed := filepath.Join(l.root, "runc-"+snapshotterName)
	worker, err := filepath.EvalSymlinks(asNamed)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	executor := filepath.Join(worker, "executor")
	entries, _ := os.ReadDir(executor) // it may have been killed before it made that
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
	for i := 0; err == nil && i < len(bundles); i++ { // never through a mount
		err = os.RemoveAll(filepath.Join(executor, bundles[i].Name()))
	}
	return err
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

// dropOrphanedLeases lets go of snapshots and blobs that no prune could reach. BuildKit
// makes a record's lease before the record, and may be killed between the two.
func dropOrphanedLeases(ctx context.Context, manager leases.Manager, records *metadata.Store) error {
	held, err := manager.List(ctx)
	for _, lease := range held {
		id, ofVariants := strings.CutSuffix(lease.ID, "-variants")
		if _, hasRecord := records.Get(id); !hasRecord && (ofVariants || lease.Labels["containerd.io/gc.flat"] != "") {
			err = errors.Join(err, manager.Delete(ctx, lease))
		}
	}
	return err
}
