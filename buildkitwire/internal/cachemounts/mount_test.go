package cachemounts

// These tests take a mount through its states, on BuildKit's own records. A step is a function of the mount's directory.

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/plugins/snapshots/native"
	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/executor"
	"github.com/moby/buildkit/executor/oci"
	resourcestypes "github.com/moby/buildkit/executor/resources/types"
	gateway "github.com/moby/buildkit/frontend/gateway/container"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver/llbsolver/mounts"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/util/network/netproviders"
	"github.com/moby/buildkit/worker/base"
	"github.com/moby/buildkit/worker/runc"
	"github.com/moby/sys/userns"
	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/journal"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/harness"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
)

func TestMain(m *testing.M) {
	logrus.SetLevel(logrus.ErrorLevel)
	harness.MainWithMounts(m.Run)
}

type daemon struct {
	*testing.T
	*Manager
	steps map[string]func(dir string) error // by command
}

func newDaemon(t *testing.T) *daemon {
	factory := runc.SnapshotterFactory{Name: "native", New: native.NewSnapshotter}
	options, err := runc.NewWorkerOpt(t.TempDir(), factory, userns.RunningInUserNS(), oci.ProcessSandbox, nil, nil,
		netproviders.Opt{Mode: "host"}, nil, "", "", false, nil, "", "", nil)
	require.NoError(t, err)
	worker, err := base.NewWorker(t.Context(), options)
	require.NoError(t, err)
	unsynced, err := journal.Open(options.Root, time.Hour)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, worker.Close()) })
	tracker := &builds.Tracker{}
	table := locations.NewTable(tracker)
	return &daemon{t, New(t.Context(), Options{
		Locations: table, Blobs: blobs.NewReader(blobs.Options{Locations: table}, options.ContentStore, nil),
		Table: layer.NewTable(), Builds: tracker, Records: worker.CacheMgr, Snapshots: worker.Snapshotter, Journal: unsynced,
		Layers: compat.SnapshotTree{Records: worker.MetadataStore, Snapshots: worker.Snapshotter},
	}), map[string]func(string) error{}}
}

func (d *daemon) build(session string) *builds.Build {
	b, err := d.Builds.Begin(d.Context(), &controlapi.SolveRequest{Session: session}, d.Locations, d.Blobs, d.Begin)
	require.NoError(d, err)
	return b
}

// hookedRecords passes cache mounts to the manager, as the daemon's hooks do.
type hookedRecords struct {
	cache.Manager
	mounts *Manager
}

func (r hookedRecords) New(ctx context.Context, parent cache.ImmutableRef, group session.Group, options ...cache.RefOption) (
	cache.MutableRef, error,
) {
	made, err := r.Manager.New(ctx, parent, group, options...)
	return r.mounts.Created(ctx, made, group), err
}

func (r hookedRecords) GetMutable(ctx context.Context, id string, options ...cache.RefOption) (cache.MutableRef, error) {
	found, err := r.Manager.GetMutable(ctx, id, options...)
	if err != nil {
		return nil, err
	}
	return r.mounts.Opened(found), nil
}

// start stands for the executor.
func (d *daemon) start(ctx context.Context, c compat.Container) (resourcestypes.Recorder, error) {
	mountable, err := c.Mounts[1].Src.Mount(ctx, false)
	if err != nil {
		return nil, err
	}
	binds, release, err := mountable.Mount()
	if err != nil {
		return nil, err
	}
	return nil, errors.Join(d.steps[c.Process.Meta.Args[0]](binds[0].Source), release())
}

// run runs a step with the cache mount /c, and returns its result.
func (d *daemon) run(b *builds.Build, command string, step func(dir string) error) (cache.ImmutableRef, error) {
	ctx, group, hooked := d.Context(), session.NewGroup(b.Session()), hookedRecords{d.Records, d.Manager}
	root, err := d.Records.New(ctx, nil, group)
	require.NoError(d, err)
	shared := &pb.Mount{Dest: "/c", CacheOpt: &pb.CacheOpt{ID: d.Name()}}
	ref, err := mounts.NewMountManager(command, hooked, nil).MountableCache(ctx, shared, nil, group)
	require.NoError(d, err)
	defer compat.Release(ctx, ref)

	d.steps[command] = step
	c := compat.Container{Mounts: []executor.Mount{gateway.MountWithSession(root, group), gateway.MountWithSession(ref, group)}}
	c.Mounts[1].Dest, c.Process.Meta.Args = "/c", []string{command}
	if _, err := (Runner{d.Manager, hooked, d.start}).Run(ctx, c); err != nil {
		return nil, errors.Join(err, root.Release(ctx))
	}
	result, err := root.Commit(ctx)
	require.NoError(d, err)
	d.StepEnded(result, root.ID())
	return result, nil
}

func (d *daemon) write(b *builds.Build, name string) {
	_, err := d.run(b, "write "+name, func(dir string) error { return os.WriteFile(filepath.Join(dir, name), nil, 0o644) })
	require.NoError(d, err)
}

func (d *daemon) list(b *builds.Build) (names []string) {
	_, err := d.run(b, "list", func(dir string) error {
		entries, err := os.ReadDir(dir)
		for _, entry := range entries {
			names = append(names, entry.Name())
		}
		return err
	})
	require.NoError(d, err)
	return names
}

func (d *daemon) onlyMount() *mount {
	all := d.allMounts(d.Context())
	require.Len(d, all, 1)
	return all[0]
}

// withOneFile returns a mount to which a build that has ended wrote the file "old".
func (d *daemon) withOneFile() *mount {
	b := d.build("earlier")
	d.write(b, "old")
	b.End()
	return d.onlyMount()
}

func TestANewMountStartsEmptyAndIsKeptUntilItIsPruned(t *testing.T) {
	d := newDaemon(t)
	m := d.withOneFile()
	require.False(t, m.isNew.Load())
	b := d.build("later")
	require.Equal(t, []string{"old"}, d.list(b))
	b.End()

	require.NoError(t, d.Records.Prune(t.Context(), nil, client.PruneInfo{All: true}))
	require.ErrorIs(t, m.checkExists(t.Context()), errGone)
	d.ForgetPruned(t.Context())
	_, isKnown := d.mounts.Load(m.record.ID())
	require.False(t, isKnown)
	require.Empty(t, d.list(d.build("after")))
}

func TestNothingLocksAMountThatAStepHas(t *testing.T) {
	d := newDaemon(t)
	m, unused := d.withOneFile(), make(chan error)
	_, err := d.run(d.build("s"), "hold", func(string) error {
		require.False(t, m.tryLockUnused())
		limited, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		require.ErrorIs(t, m.awaitUnused(limited), context.DeadlineExceeded)
		go func() { unused <- m.awaitUnused(t.Context()) }()
		return nil
	})
	require.NoError(t, err)
	require.NoError(t, <-unused)
	require.True(t, m.tryLockUnused())
}

func TestAMountThatACrashLeftIncompleteStartsEmpty(t *testing.T) {
	lazy := decodeState(frozenState)
	for name, left := range map[string]state{
		"while it was extracted": {}, "while it was swapped": {Below: lazy.Below, Swap: 1}, "by a reboot": lazy,
	} {
		t.Run(name, func(t *testing.T) {
			d := newDaemon(t)
			m := d.withOneFile()
			require.NoError(t, m.saveState(left))
			require.Empty(t, d.list(d.build("s")))
			_, isSet := stateOf(m.record)
			require.False(t, isSet)
		})
	}
}

func TestAnInterruptedSwapEndsInTheStateOfItsDirectory(t *testing.T) {
	for name, wasExchanged := range map[string]bool{"before the exchange": false, "after it": true} {
		t.Run(name, func(t *testing.T) {
			d := newDaemon(t)
			m := d.withOneFile()
			dir, err := m.directory(t.Context())
			require.NoError(t, err)
			sibling := dir.path + siblingSuffix
			require.NoError(t, os.Mkdir(sibling, 0o755))
			var complete unix.Stat_t
			require.NoError(t, unix.Lstat(map[bool]string{false: sibling, true: dir.path}[wasExchanged], &complete))
			require.NoError(t, m.saveState(state{Below: decodeState(frozenState).Below, Swap: complete.Ino}))

			New(t.Context(), d.Options)
			s, isLazy := stateOf(m.record)
			require.Equal(t, !wasExchanged, isLazy)
			require.Zero(t, s.Swap)
			require.NoDirExists(t, sibling)
			require.FileExists(t, filepath.Join(dir.path, "old"))
		})
	}
}

func TestAnEmptiedMountIsFilledAgainOnlyByTheBuildThatWroteToIt(t *testing.T) {
	d := newDaemon(t)
	writer, other := d.build("writer"), d.build("other")
	d.write(writer, "a")
	d.write(writer, "b")
	require.NoError(t, d.onlyMount().discard(t.Context()))
	require.Empty(t, d.list(other))
	require.Equal(t, []string{"a", "b"}, d.list(writer))
}

func TestAStepWhoseWritesCannotBeRestoredIsNoLongerAHit(t *testing.T) {
	d := newDaemon(t)
	b := d.build("s")
	var outcome error
	result, err := d.run(b, "fetch", func(string) error { return outcome })
	require.NoError(t, err)
	require.NoError(t, d.onlyMount().discard(t.Context()))
	outcome = errors.New("no network")
	_, err = d.run(b, "compile", func(string) error { return errors.New("it must not start") })
	require.ErrorContains(t, err, "that step has now failed: no network")
	require.False(t, HasLostWrites(t.Context(), result))
	b.End()
	require.True(t, HasLostWrites(t.Context(), result))
}
