// Package cachemounts carries the contents of RUN --mount=type=cache from one daemon to the next, inside the build
// cache.
//
// BuildKit creates and finds a mount's directory as usual. A new mount is then filled with the files that an imported
// cache has stored for it, through an overlay on FUSE if possible, and otherwise by extraction. An export stores the
// mount again. A stored mount that cannot be used costs time, and never changes a build's result.
package cachemounts

import (
	"context"
	"maps"
	"slices"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/journal"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Options are what a Manager needs of the daemon.
type Options struct {
	Defaults  Defaults
	Locations *locations.Table
	Blobs     *blobs.Reader
	Waits     *blobs.Waits
	Table     *layer.Table
	Builds    *builds.Tracker
	// Records and Snapshots belong to the worker.
	Records   cache.Manager
	Snapshots bksnapshot.Snapshotter
	Layers    compat.SnapshotTree
	// Journal must be told before anything writes to a mount's directory.
	Journal *journal.Journal
	// ScratchDir holds new packs until they are uploaded.
	ScratchDir string
	// Lazy is nil if nothing can be mounted lazily, and NotLazy then says why.
	Lazy    *lazyworker.Worker
	NotLazy error
}

// Manager has a worker's cache mounts. It is safe for concurrent use.
type Manager struct {
	Options

	mounts syncmap.Map[string, *mount] // by the ID of the record
	// trees has the latest listings of snapshots, by name. A listing shares most of its memory with those below it.
	trees *lru.Cache[string, *inputs.File]
	// pairing makes it one operation to check and mark two mounts.
	pairing sync.Mutex

	mu      sync.Mutex
	steps   []step
	writers []*writer
}

// New also repairs what a crash has left, so no build may have started.
func New(ctx context.Context, options Options) *Manager {
	const keptTrees = 32
	trees, _ := lru.New[string, *inputs.File](keptTrees) // the size is positive
	m := &Manager{Options: options, trees: trees}
	m.finishSwaps(ctx)
	m.clearTopLayers(ctx)
	return m
}

// step is a build step that has cache mounts. If the step is a cache hit, it never opens them.
type step struct {
	sessions session.Group
	targets  map[string][]string // by ID
	unshared []string            // IDs
	written  []string            // IDs
	vertex   digest.Digest
	command  inputs.Command
}

// AddVertex records the IDs of a step's cache mounts. It must be called for every step of every build.
func (m *Manager) AddVertex(v solver.Vertex, sessions session.Group) {
	definition, _ := v.Sys().(*pb.Op)
	targets, unshared, written := map[string][]string{}, []string{}, []string{}
	for _, mount := range definition.GetExec().GetMounts() {
		if mount.GetMountType() == pb.MountType_CACHE {
			id := mount.GetCacheOpt().GetID()
			targets[id] = append(targets[id], mount.GetDest())
			if mount.GetCacheOpt().GetSharing() != pb.CacheSharingOpt_SHARED {
				unshared = append(unshared, id)
			}
			if !mount.GetReadonly() {
				written = append(written, id)
			}
		}
	}
	if len(targets) > 0 {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.steps = append(m.steps, step{sessions, targets, unshared, written, v.Digest(), commandOf(definition.GetExec().GetMeta())})
	}
}

// buildsOf returns the running builds that share a step.
func (m *Manager) buildsOf(sessions session.Group) []*Build {
	return builds.StatesOf[*Build](m.Builds.Of(session.AllSessionIDs(sessions))...)
}

func (m *Manager) running() []*Build { return builds.StatesOf[*Build](m.Builds.All()...) }

// steps returns the build's steps that have cache mounts. After a failure, BuildKit has taken the build from their sessions.
func (b *Build) steps() []step {
	b.manager.mu.Lock()
	all := slices.Clone(b.manager.steps)
	b.manager.mu.Unlock()
	return slices.DeleteFunc(all, func(s step) bool { return !s.belongsTo(b) })
}

func (s step) belongsTo(b *Build) bool { return b.IsIn(s.sessions) || b.Vertex(s.vertex) != nil }

// targetsOf returns the targets of the cache mounts that a build's steps use, by ID.
func (m *Manager) targetsOf(b *Build) map[string][]string {
	all := map[string][]string{}
	for _, opened := range b.openedMounts() {
		all[opened.id()] = union(all[opened.id()], opened.notes().Targets)
	}
	for _, s := range b.steps() {
		for id, targets := range s.targets {
			all[id] = union(all[id], targets)
		}
	}
	return all
}

// isLockedBy reports whether a step of one of the builds has the mount with an ID to itself.
func (m *Manager) isLockedBy(users []*Build, id string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.ContainsFunc(m.steps, func(s step) bool {
		return slices.Contains(s.unshared, id) && slices.ContainsFunc(users, func(b *Build) bool { return b.IsIn(s.sessions) })
	})
}

// openersOf returns the running builds whose steps have opened a mount.
func (m *Manager) openersOf(opened *mount) []*Build {
	return slices.DeleteFunc(m.running(), func(b *Build) bool { return !slices.Contains(b.openedMounts(), opened) })
}

// Retire takes the IDs of the mounts that --no-cache empties. After the call, no running build fills those mounts
// from an imported cache or re-exports their imported copies.
func (m *Manager) Retire(ids map[string]bool) {
	for _, b := range m.running() {
		b.mu.Lock()
		for id := range ids {
			b.retired[id] = true
		}
		b.mu.Unlock()
	}
}

func (m *Manager) forgetEndedSteps() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.steps = slices.DeleteFunc(m.steps, func(s step) bool { return !slices.ContainsFunc(m.running(), s.belongsTo) })
	m.writers = slices.DeleteFunc(m.writers, func(w *writer) bool { return !slices.ContainsFunc(m.running(), w.belongsTo) })
}

func (m *Manager) mountOf(record cache.RefMetadata) *mount {
	found, _ := m.mounts.LoadOrStore(record.ID(), newMount(m, record))
	return found
}

// allMounts returns all cache mounts that steps can still use.
func (m *Manager) allMounts(ctx context.Context) (all []*mount) {
	records, err := compat.CacheMounts(ctx, m.Records)
	if err != nil {
		bklog.G(ctx).Warnf("listing cache mounts: %v", err)
	}
	for _, record := range records {
		all = append(all, m.mountOf(record))
	}
	return all
}

// ForgetPruned releases the mounts whose records have been pruned.
func (m *Manager) ForgetPruned(ctx context.Context) {
	known := maps.Collect(m.mounts.Range)
	if len(known) == 0 {
		return
	}
	records, err := compat.CacheMounts(ctx, m.Records)
	for _, record := range records {
		delete(known, record.ID())
	}
	for id, gone := range known {
		if err == nil && gone.tryLockUnused() {
			gone.dropSeed(ctx)
			m.mounts.Delete(id)
			gone.unlock()
		}
	}
}
