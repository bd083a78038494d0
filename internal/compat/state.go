package compat

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/moby/buildkit/util/db"
	"github.com/moby/buildkit/worker/base"
	bolt "go.etcd.io/bbolt"
)

// WorkerDir is where the OCI worker with that snapshotter keeps its state.
func WorkerDir(root, snapshotterName string) string {
	return filepath.Join(root, "runc-"+snapshotterName)
}

// BundlesDir returns the directory that has a subdirectory for each running step, named after the step's container.
func BundlesDir(workerDir string) string { return filepath.Join(workerDir, "executor") }

// Database runs a function in a writable transaction, and rolls back on error.
type Database func(func(*bolt.Tx) error) error

// Databases returns the two databases that the OCI worker writes to for each layer: BuildKit's records and
// containerd's.
func Databases(options base.WorkerOpt) []Database {
	return []Database{options.MetadataStore.DB().Update, options.ContentMetadata.(db.Transactor).Update}
}

// IsPooled reports whether BuildKit has mounted a writable overlay itself, as it does for a step's
// root. It then shows the executor only a bind mount from its pool.
func IsPooled(mounts []mount.Mount, poolDir string) bool {
	return len(mounts) == 1 && filepath.Dir(mounts[0].Source) == poolDir
}

// VolatileAfterWorkDir makes an overlay volatile when it is appended to the workdir option. BuildKit would remove a
// separate volatile option, and its differ would not recognize it. When BuildKit makes a mount read-only, it drops
// workdir together with this suffix.
const VolatileAfterWorkDir = ",volatile"

// MountsOf returns a ref's read-only mounts, without mounting them. The top layer of an overlay is its first lower
// directory.
func MountsOf(ctx context.Context, ref cache.ImmutableRef, group session.Group) (_ []mount.Mount, release func(), _ error) {
	mountable, err := ref.Mount(ctx, true, group)
	if err != nil {
		return nil, nil, err
	}
	mounts, releaseMounts, err := mountable.Mount()
	return mounts, func() {
		if releaseMounts != nil {
			_ = releaseMounts()
		}
	}, err
}

// Release releases a ref or a chain, even if ctx has ended. If that fails, garbage collection removes what is left.
func Release(ctx context.Context, held interface{ Release(context.Context) error }) {
	_ = held.Release(context.WithoutCancel(ctx))
}

// WithMount mounts a ref read-only while use runs. The ref must not be nil.
func WithMount(ctx context.Context, ref cache.ImmutableRef, group session.Group, use func(root string) error) error {
	mountable, err := ref.Mount(ctx, true, group)
	if err != nil {
		return err
	}
	mounter := bksnapshot.LocalMounter(mountable)
	root, err := mounter.Mount()
	if err == nil {
		err = use(filepath.Clean(root)) // it is below $TMPDIR, which need not be clean
	}
	return errors.Join(err, mounter.Unmount())
}
