package lazyworker

// A step's writes do not wait for the disk. They are synced when its build has ended.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/kernelversion"
	"github.com/moby/buildkit/client"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// delaysBeforeSync sets the interval between syncs in a long build, which limits the work that a crash can lose.
const delaysBeforeSync = 6

var hasVolatile = sync.OnceValue(func() bool {
	has, _ := kernelversion.GreaterEqualThan(kernelversion.KernelVersion{Kernel: 5, Major: 10})
	return has
})

// asVolatile adds the volatile option to an active snapshot's mounts, where possible. It skips cache mounts, because
// they are written to repeatedly, long after they were created.
func (w *Worker) asVolatile(name string, mounts []mount.Mount) (_ []mount.Mount, released func()) {
	at := slices.IndexFunc(mounts[0].Options, func(option string) bool { return strings.HasPrefix(option, "workdir=") })
	number, err := strconv.ParseUint(snapshotID(mounts[0].Options), 10, 64)
	if at < 0 || err != nil || !hasVolatile() || compat.IsCacheMount(w.MetadataStore, name) {
		return mounts, func() {}
	}
	unmounted, isOnly, err := w.unsyncedSnapshots.Mount(number)
	if err != nil {
		logrus.Warnf("a step's writes wait for the disk: %v", err)
		return mounts, func() {}
	}
	// The kernel leaves this marker after each volatile overlay, and refuses to mount again while it exists.
	if isOnly {
		_ = os.RemoveAll(filepath.Join(workDirOf(snapshot.UpperDir(mounts[0])), "work/incompat"))
	}
	mounts = slices.Clone(mounts)
	mounts[0].Options = slices.Clone(mounts[0].Options)
	mounts[0].Options[at] += compat.VolatileAfterWorkDir
	return mounts, unmounted
}

// writeUnsynced must succeed before files are written straight to a snapshot's directory. Call written afterwards.
func (w *Worker) writeUnsynced(dir string) (written func(), _ error) {
	number, err := strconv.ParseUint(filepath.Base(filepath.Dir(dir)), 10, 64)
	if err == nil {
		written, _, err = w.unsyncedSnapshots.Mount(number)
	}
	return written, err
}

func (w *Worker) syncSnapshots() {
	if err := w.unsyncedSnapshots.Sync(); err != nil {
		logrus.Warnf("the latest steps' results will be dropped after a reboot: %v", err)
	}
}

// syncSnapshotsWhile syncs the snapshots periodically, and once more when ended is called.
func (w *Worker) syncSnapshotsWhile() (ended func()) {
	over := make(chan struct{})
	go func() {
		for {
			select {
			case <-time.After(max(delaysBeforeSync*w.delay, time.Second)):
				w.syncSnapshots()
			case <-over:
				w.syncSnapshots()
				return
			}
		}
	}()
	return func() { close(over) }
}

// discardSnapshotsFrom prunes the records of the snapshots numbered first or higher, and all records built on them.
func (w *Worker) discardSnapshotsFrom(ctx context.Context, first uint64) error {
	names, err := w.snapshotter.NamesFrom(ctx, first)
	if err != nil {
		return err
	}
	torn, err := compat.RecordsOnSnapshots(w.MetadataStore, names)
	if err != nil || len(torn) == 0 {
		return err
	}
	logrus.Warnf("the machine went down before the latest steps were written to disk: %d records are dropped", len(torn))
	rule := client.PruneInfo{All: true}
	for _, id := range torn {
		rule.Filter = append(rule.Filter, "id=="+id)
	}
	if err := w.CacheMgr.Prune(ctx, nil, rule); err != nil {
		return err
	}
	left, err := compat.RecordsOnSnapshots(w.MetadataStore, names)
	if len(left) > 0 {
		err = errors.Join(err, fmt.Errorf("%d of them cannot be pruned: remove %s", len(left), w.root))
	}
	return err
}
