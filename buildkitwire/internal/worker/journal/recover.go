package journal

import (
	"context"
	"errors"
	"fmt"

	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/worker/base"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// Recover passes the snapshots that may be torn to drop. After a reboot, those are all that the journal lists. If only
// the process died, they are the ones that it was writing to and for which needsDaemon returns true.
func (j *Journal) Recover(needsDaemon func(snapshot string) bool, drop func(snapshots []string) error) error {
	var torn []string
	for snapshot, e := range j.entries {
		if j.wasRebooted || e.writers > 0 && needsDaemon(snapshot) {
			torn = append(torn, snapshot)
			delete(j.entries, snapshot)
		}
		e.writers = 0
	}
	if len(torn) > 0 {
		if err := drop(torn); err != nil {
			return err
		}
		if err := j.rewrite(); err != nil {
			return err
		}
	}
	if len(j.entries) > 0 {
		go j.syncOrWarn()
	}
	return nil
}

// Drop removes snapshots, their records, and all that was built on them. The worker must not have been created yet.
func Drop(ctx context.Context, worker base.WorkerOpt, snapshots []string) error {
	records, err := compat.DropRecordsOn(ctx, worker, snapshots)
	if records > 0 {
		logrus.Warnf("the daemon or the machine went down before the latest steps were written to disk: %d records are dropped",
			records)
	}
	for _, snapshot := range snapshots {
		// BuildKit would reuse a layer's snapshot even without a record.
		if _, missing := worker.Snapshotter.Stat(ctx, snapshot); !errdefs.IsNotFound(missing) {
			err = errors.Join(err, missing, fmt.Errorf("snapshot %s is still there", snapshot))
		}
	}
	if err != nil {
		return fmt.Errorf("dropping the steps that were not on disk; remove %s to start afresh: %w", worker.Root, err)
	}
	return nil
}
