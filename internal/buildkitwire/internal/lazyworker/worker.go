// Package lazyworker fits lazy layers into BuildKit's OCI worker, by wrapping
// its snapshotter, its executor and its image source.
//
// A lazy layer's diff ID is never checked. Its snapshot is therefore accepted
// only under a chain ID that also covers the index digest that we verify;
// otherwise a lying cache could poison other builds' snapshots.
package lazyworker

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/plugins/snapshots/overlay/overlayutils"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/moby/buildkit/util/db"
	"github.com/moby/buildkit/worker/base"
	"github.com/moby/buildkit/worker/runc"
	"github.com/moby/sys/userns"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/completion"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/firstbuild"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/snapshotter"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/syncmap"
)

// snapshotterName is the only name under which BuildKit offers a snapshotter
// layers to mount lazily.
const snapshotterName = "stargz"

// Layers is the machinery behind one worker's lazy layers.
type Layers struct {
	root        string
	grace       *firstbuild.Grace
	catalog     *blobs.Catalog
	server      *mountserver.Client
	snapshotter *snapshotter.Snapshotter
	writable    *writableOverlays
	records     *metadata.Store
	completer   *completion.Completer
	warmer      *warmer
	ledger      *ledger.Ledger
	builds      *builds.Tracker
	series      syncmap.Map[<-chan struct{}, *series] // by the Done of its context
}

// Supported says why layers cannot be lazy under a state directory that is
// known to support overlayfs.
func Supported(stateDir string) error {
	if err := SupportsOverlays(stateDir); err != nil {
		return err
	}
	if err := mountserver.Probe(stateDir); err != nil {
		return fmt.Errorf("FUSE is not available: %w", err)
	}
	return nil
}

// SupportsOverlays is the part of Supported that is about overlayfs.
func SupportsOverlays(stateDir string) error {
	if userns.RunningInUserNS() {
		if ok, err := overlayutils.NeedsUserXAttr(stateDir); !ok {
			return errors.Join(errors.New("rootless overlayfs lacks the userxattr option of Linux 5.11"), err)
		}
	}
	return nil
}

// Start starts the FUSE server for BuildKit's state directory.
func Start(stateDir string, cacheSize int64, catalog *blobs.Catalog, account *ledger.Ledger, running *builds.Tracker) (*Layers, error) {
	// A directory of our own keeps us apart from stock's stargz worker.
	root := filepath.Join(stateDir, "lazylayer-v1")
	grace, err := firstbuild.Open(root)
	if err != nil {
		return nil, err
	}
	server, err := mountserver.Start(root, cacheSize, catalog, account)
	if err != nil {
		return nil, err
	}
	return &Layers{root: root, grace: grace, catalog: catalog, server: server, ledger: account, builds: running}, nil
}

// Close unmounts every layer.
func (l *Layers) Close() error { return l.server.Close() }

// Grace says when the worker's databases are synced. End it before the worker is closed.
func (l *Layers) Grace() *firstbuild.Grace { return l.grace }

// WorkerRoot and SnapshotterFactory are what runc.NewWorkerOpt must be given.
func (l *Layers) WorkerRoot() string { return l.root }

// SnapshotterFactory goes with WorkerRoot.
func (l *Layers) SnapshotterFactory() runc.SnapshotterFactory {
	return runc.SnapshotterFactory{Name: snapshotterName, New: func(root string) (_ snapshots.Snapshotter, err error) {
		l.snapshotter, err = snapshotter.New(root, l.server)
		return l.snapshotter, err
	}}
}

// NewWorker is base.NewWorker for options that were made with SnapshotterFactory.
func (l *Layers) NewWorker(ctx context.Context, options base.WorkerOpt) (*base.Worker, error) {
	err := l.grace.Cover(options.MetadataStore.DB().Update, options.ContentMetadata.(db.Transactor).Update, l.snapshotter.UpdateRecords)
	if err != nil {
		return nil, err
	}
	l.writable = &writableOverlays{poolDir: options.MountPoolRoot, uses: map[string][]*use{}}
	l.records, l.warmer = options.MetadataStore, startWarmer(l)
	below := options.Snapshotter
	options.ContentStore.Store = chunked.WithTars(options.ContentStore.Store, l.snapshotter.TarOf)
	options.Snapshotter = workerSnapshotter{options.Snapshotter, l, options.ContentStore}
	options.Executor = guardedExecutor{options.Executor, l}
	worker, err := base.NewWorker(ctx, options)
	if err != nil {
		return nil, err
	}
	if err := dropOrphanedLeases(ctx, options.LeaseManager, l.records); err != nil {
		return nil, err
	}
	worker.ImageSource.CacheAccessor = imageAccessor{worker.ImageSource.CacheAccessor, l.catalog}
	l.completer = completion.Start(completion.Worker{
		Catalog: l.catalog, Ledger: l.ledger, Server: l.server, Snapshots: below, Backend: l.snapshotter, Records: l.records, Refs: worker.CacheMgr,
	})
	return worker, nil
}

// Completer is there once the worker is. Close it before the worker.
func (l *Layers) Completer() *completion.Completer { return l.completer }

// OpenIndexes fetches and verifies the indexes in a chain, but for those of blobs
// that are here. An error means that a blob is missing, corrupt or out of reach.
func (l *Layers) OpenIndexes(ctx context.Context, chain mountserver.Chain) error {
	var bottom, loose []mountserver.Layer
	for i, layer := range chain {
		switch layer.Profile = ""; {
		case !layer.IsLazy() || l.catalog.IsKept(ctx, layer.Blob):
		case i == len(bottom):
			bottom = append(bottom, layer)
		default:
			loose = append(loose, layer)
		}
	}
	if len(bottom)+len(loose) == 0 {
		return nil
	}
	opened, err := l.server.Open(ctx, bottom, loose...)
	for _, layer := range opened.Served {
		l.catalog.SetTailSize(layer.Blob, layer.Index.TailSize)
	}
	return err
}

// Profiles returns what builds have read of those layers that they mounted.
func (l *Layers) Profiles(ctx context.Context, layers []mountserver.Layer) (map[digest.Digest]fetch.Profile, error) {
	return l.server.Profiles(ctx, layers)
}

// withProfiles adds the profiles that the layers were last imported with.
func (l *Layers) withProfiles(chain mountserver.Chain) (_ mountserver.Chain, anyProfile bool) {
	chain = slices.Clone(chain)
	for i := range chain {
		described, _ := l.catalog.Describe(chain[i].Blob)
		chain[i].Profile, anyProfile = described.Profile, anyProfile || described.Profile != ""
	}
	return chain, anyProfile
}

// ReadFailureSince returns why a read last failed, if one has since start.
func (l *Layers) ReadFailureSince(start time.Time) error {
	l.server.Settle()
	return l.server.LatestSince(start)
}

// Guard returns a check that fails if the FUSE server has died since, under layers that may have been read.
func (l *Layers) Guard() (check func() error) {
	survived := l.server.Guard()
	return func() error {
		if err := survived(); err != nil {
			return fmt.Errorf("reading a lazy layer failed: %w", err)
		}
		return nil
	}
}
