// Package snapshot extends containerd's overlayfs snapshotter with snapshots whose directory is a FUSE mount of a
// layer that was never extracted.
//
// Such a snapshot is mounted on first use, not when it is created, and can later become an ordinary snapshot. While
// unmounted, it is an empty directory. So hold [Snapshotter.Use] for as long as you may make a mount that refers to
// the snapshot.
package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/core/snapshots/storage"
	"github.com/containerd/containerd/v2/plugins/snapshots/overlay"
	"github.com/containerd/errdefs"
	bolt "go.etcd.io/bbolt"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Snapshotter implements snapshots.Snapshotter.
type Snapshotter struct {
	snapshots.Snapshotter
	root    string
	records *storage.MetaStore
	server  *mountclient.Client

	layersByDir syncmap.Map[string, layer.Layer] // mount points that were handed out
	// inUse is read-locked by everyone who relies on a FUSE mount. Writers use TryLock, and never wait.
	inUse sync.RWMutex
	uses  *uses
	// layerRemoved is set from the removal of a layer's snapshot until Cleanup has removed the layer's chunks.
	layerRemoved atomic.Bool
}

// New opens the snapshots under root.
func New(root string, server *mountclient.Client) (*Snapshotter, error) {
	records, err := storage.NewMetaStore(filepath.Join(root, "metadata.db"))
	if err != nil {
		return nil, err
	}
	options := mountOptions(filepath.Dir(root))
	plain, err := overlay.NewSnapshotter(root, overlay.WithMetaStore(records), overlay.AsynchronousRemove, options)
	if err != nil {
		return nil, err
	}
	return &Snapshotter{Snapshotter: plain, root: root, records: records, server: server, uses: newUses()}, nil
}

// Prepare follows containerd's protocol for remote snapshots if it is given
// [Acceptance.Labels]: it commits the target at once and returns ErrAlreadyExists. Any
// other error then says why the layer has to be extracted.
func (s *Snapshotter) Prepare(ctx context.Context, key, parent string, opts ...snapshots.Opt) ([]mount.Mount, error) {
	labels, err := LabelsOf(opts)
	if err != nil {
		return nil, err
	}
	if target := labels[snapshots.LabelSnapshotRef]; target != "" && labels[layerLabel] != "" {
		l, err := parseLayerLabel(labels[layerLabel])
		if err != nil {
			return nil, err
		}
		stored := map[string]string{snapshots.LabelSnapshotRef: target}
		if l.IsLazy() {
			stored[compat.RemoteLabel] = "lazylayer"
		}
		return nil, s.CommitLayer(ctx, key, target, parent, Acceptance{layer: l}, stored)
	}
	return s.withLowers(ctx, parent, func() ([]mount.Mount, error) { return s.Snapshotter.Prepare(ctx, key, parent, opts...) })
}

// CommitLayer creates the named snapshot, which FUSE will serve. It signals success by returning ErrAlreadyExists, as
// in containerd's protocol for remote snapshots.
func (s *Snapshotter) CommitLayer(ctx context.Context, key, name, parent string, a Acceptance, labels map[string]string) error {
	below, err := s.ancestry(ctx, parent)
	if err != nil {
		return err
	}
	if err := s.server.Accepts(ctx, append(below.Chain, a.layer)); err != nil {
		return err
	}
	labels[layerLabel] = formatLayerLabel(a.layer)
	err = s.records.WithTransaction(ctx, true, func(ctx context.Context) error {
		if _, err := storage.CreateSnapshot(ctx, snapshots.KindActive, key, parent); err != nil {
			return err
		}
		_, err := storage.CommitActive(ctx, key, name, snapshots.Usage{}, snapshots.WithLabels(labels))
		return err
	})
	return cmp.Or(err, fmt.Errorf("lazy snapshot %q: %w", name, errdefs.ErrAlreadyExists))
}

// Commit leaves it to [Snapshotter.Usage] to measure the files, because the next step would wait for that.
func (s *Snapshotter) Commit(ctx context.Context, name, key string, opts ...snapshots.Opt) error {
	return s.records.WithTransaction(ctx, true, func(ctx context.Context) error {
		_, err := storage.CommitActive(ctx, key, name, snapshots.Usage{}, opts...)
		return err
	})
}

// View implements snapshots.Snapshotter.
func (s *Snapshotter) View(ctx context.Context, key, parent string, opts ...snapshots.Opt) ([]mount.Mount, error) {
	return s.withLowers(ctx, parent, func() ([]mount.Mount, error) { return s.Snapshotter.View(ctx, key, parent, opts...) })
}

// Mounts implements snapshots.Snapshotter.
func (s *Snapshotter) Mounts(ctx context.Context, key string) ([]mount.Mount, error) {
	return s.withLowers(ctx, key, func() ([]mount.Mount, error) { return s.Snapshotter.Mounts(ctx, key) })
}

// UpdateRecords runs change in a writable transaction on the snapshots' database.
func (s *Snapshotter) UpdateRecords(change func(*bolt.Tx) error) error {
	_, transaction, err := s.records.TransactionContext(context.Background(), true)
	if err != nil {
		return err
	}
	if err := change(transaction.(*bolt.Tx)); err != nil {
		return errors.Join(err, transaction.Rollback())
	}
	return transaction.Commit()
}

// Locate returns where a snapshot's files are, and its labels.
func (s *Snapshotter) Locate(ctx context.Context, key string) (dir string, info snapshots.Info, err error) {
	err = s.records.WithTransaction(ctx, false, func(ctx context.Context) (err error) {
		var id string
		id, info, _, err = storage.GetInfo(ctx, key)
		dir = s.dir(id)
		return err
	})
	return dir, info, err
}

// walk calls visit for each snapshot.
func (s *Snapshotter) walk(ctx context.Context, visit func(id string, info snapshots.Info)) error {
	err := s.records.WithTransaction(ctx, false, func(ctx context.Context) error {
		return storage.WalkInfo(ctx, func(ctx context.Context, info snapshots.Info) error {
			id, _, _, err := storage.GetInfo(ctx, info.Name)
			if err == nil {
				visit(id, info)
			}
			return err
		})
	})
	if errdefs.IsNotFound(err) { // there is no snapshot yet
		return nil
	}
	return err
}

// dir is where the overlayfs snapshotter expects a snapshot's files.
func (s *Snapshotter) dir(id string) string { return filepath.Join(s.root, "snapshots", id, "fs") }

// NamesFrom returns BuildKit's names of the snapshots whose directory number is first or higher.
func (s *Snapshotter) NamesFrom(ctx context.Context, first uint64) (names []string, err error) {
	err = s.walk(ctx, func(id string, info snapshots.Info) {
		if number, _ := strconv.ParseUint(id, 10, 64); number >= first {
			names = append(names, compat.SnapshotName(info.Name))
		}
	})
	return names, err
}
