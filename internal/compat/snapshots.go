package compat

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/moby/buildkit/worker/base"
	bolt "go.etcd.io/bbolt"
)

const (
	// recordsBucket has a bucket for each record.
	recordsBucket = "_main"
	// temporaryLeases matches the leases that BuildKit deletes when it starts.
	temporaryLeases = `labels."buildkit/lease.temporary"`
)

// SnapshotOf returns the current name of a record's snapshot.
func SnapshotOf(record cache.RefMetadata) string {
	return cmp.Or(record.GetString(equalMutableKey), record.GetString(snapshotKey), record.ID())
}

// SnapshotName returns BuildKit's name for a snapshot, given the name that the snapshotter below containerd's metadata
// store knows it by.
func SnapshotName(backendName string) string {
	parts := strings.SplitN(backendName, "/", 3) // a namespace and a number come first
	return parts[len(parts)-1]
}

// IsCommitted reports whether an active snapshot holds a finished result. BuildKit removes the result's record before
// it writes to such a snapshot again.
func IsCommitted(store *metadata.Store, snapshot string) (found bool) {
	// This runs for each mount, and store.All would decode every value of every record.
	_ = store.DB().View(func(tx *bolt.Tx) error {
		records := tx.Bucket([]byte(recordsBucket))
		if records == nil {
			return nil
		}
		quoted := []byte(`"` + snapshot + `"`)
		return records.ForEachBucket(func(id []byte) error {
			found = found || bytes.Contains(records.Bucket(id).Get([]byte(equalMutableKey)), quoted)
			return nil
		})
	})
	return found
}

// DropRecordsOn removes the records that use one of the snapshots, all records built on those, and then the snapshots.
// Unlike a prune, it reads none of their files. The worker must not have been created yet.
func DropRecordsOn(ctx context.Context, worker base.WorkerOpt, snapshots []string) (count int, _ error) {
	ids, err := recordsOn(worker.MetadataStore, snapshots)
	if err != nil {
		return 0, err
	}
	temporary, err := worker.LeaseManager.List(ctx, temporaryLeases)
	for _, lease := range temporary {
		err = errors.Join(err, worker.LeaseManager.Delete(ctx, lease))
	}
	for _, id := range ids {
		err = errors.Join(err, worker.MetadataStore.Clear(id))
	}
	if err := errors.Join(err, DropOrphanedLeases(ctx, worker.LeaseManager, worker.MetadataStore)); err != nil {
		return 0, err
	}
	_, err = worker.GarbageCollect(ctx)
	return len(ids), err
}

// recordsOn lists the records that DropRecordsOn removes. It lists the records that were built on others first, so
// that an interrupted removal finds the rest again.
func recordsOn(store *metadata.Store, snapshots []string) (found []string, _ error) {
	items, err := store.All()
	children := map[string][]string{}
	for _, item := range items {
		parents := stored[[]string](item, mergeParentsKey)
		for _, key := range []string{parentKey, lowerDiffKey, upperDiffKey, equalMutableKey} {
			parents = append(parents, stored[string](item, key))
		}
		for _, parent := range parents {
			children[parent] = append(children[parent], item.ID())
		}
	}
	isFound := map[string]bool{}
	var add func(id string)
	add = func(id string) {
		if isFound[id] {
			return
		}
		isFound[id] = true
		for _, child := range children[id] {
			add(child)
		}
		found = append(found, id)
	}
	for _, item := range items {
		if slices.Contains(snapshots, cmp.Or(stored[string](item, snapshotKey), item.ID())) {
			add(item.ID())
		}
	}
	return found, err
}
