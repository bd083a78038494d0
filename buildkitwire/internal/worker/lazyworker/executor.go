package lazyworker

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/executor"
	resourcestypes "github.com/moby/buildkit/executor/resources/types"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/layer"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/prefetch"
)

// guardedExecutor fails a step as soon as a read from one of its layers fails.
// The command may ignore the error and exit with 0, and its result would be cached.
type guardedExecutor struct {
	executor.Executor
	worker *Worker
}

func (e guardedExecutor) Run(ctx context.Context, id string, root executor.Mount, mounts []executor.Mount,
	process executor.ProcessInfo, started chan<- struct{},
) (resourcestypes.Recorder, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	s := &step{worker: e.worker, running: ctx, cancel: cancel, programs: programsNamedBy(process.Meta)}
	s.is32Bit.Store(builds.Has32BitImage(ctx))
	root.Src = watchedSource{root.Src, s, true}
	mounts = slices.Clone(mounts)
	for i := range mounts {
		if mounts[i].Src != nil {
			mounts[i].Src = watchedSource{mounts[i].Src, s, false}
		}
	}
	recorder, err := e.Executor.Run(ctx, id, root, mounts, process, started)
	if failure := s.end(); failure != nil {
		// err is dropped: the solver would take its cancellation as a cue to run the step again.
		return recorder, failure
	}
	return recorder, err
}

// step watches the lazy layers of one container.
type step struct {
	worker   *Worker
	running  context.Context
	cancel   context.CancelCauseFunc
	programs []string
	is32Bit  atomic.Bool

	mu      sync.Mutex
	watches []watch
	failure error
}

type watch struct {
	server mountclient.Instance
	stop   func()
}

// watch follows the lazy layers behind one of the container's mounts.
func (s *step) watch(ctx context.Context, mounts []mount.Mount, isRoot bool) (released func(), err error) {
	uses, err := s.worker.writable.behind(mounts)
	if err != nil {
		return nil, err
	}
	direct, release, err := s.worker.mountLowers(mounts)
	if err != nil {
		return nil, err
	}
	release() // the snapshotter's own hook holds them
	if direct != nil {
		uses = append(uses, direct)
	}
	for _, u := range uses {
		stopFailures, stopWaits := s.worker.server.Watch(u.Dirs, s.fail), s.worker.catalog.ShowWaits(s.running, u.Chain.Has)
		stop := func() {
			stopFailures()
			stopWaits()
		}
		s.mu.Lock()
		s.watches = append(s.watches, watch{u.server, stop})
		s.mu.Unlock()
		s.worker.localCopies.Step(s.running, u.Chain)
	}
	if !isRoot || len(uses) == 0 {
		return func() {}, nil
	}
	chain, anyProfile := prefetch.WithProfiles(s.worker.catalog, uses[0].Chain)
	if err := s.worker.server.Prefetch(ctx, chain, prefetch.StartupFiles); err != nil || direct != nil || !anyProfile {
		return func() {}, err
	}
	return s.worker.warmer.Warm(mounts[0].Source, uses[0].Lowers), nil
}

func (s *step) fail(cause *layer.Error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure == nil {
		s.failure = readFailed(cause)
		s.cancel(s.failure)
	}
}

func (s *step) end() error {
	s.mu.Lock()
	watches := s.watches
	s.mu.Unlock()
	var checked mountclient.Instance
	for _, w := range watches {
		if w.server != checked {
			if err := w.server.Check(); err != nil {
				s.fail(err)
			}
			checked = w.server
		}
		w.stop()
	}
	s.cancel(nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failure
}

// watchedSource lets the step see the mounts when the executor makes them.
type watchedSource struct {
	executor.Mountable
	step   *step
	isRoot bool
}

func (w watchedSource) Mount(ctx context.Context, readonly bool) (executor.MountableRef, error) {
	if !readonly {
		ctx = context.WithValue(ctx, writableMountKey{}, w.step.withOneDevice)
	}
	mountable, err := w.Mountable.Mount(ctx, readonly)
	if err != nil {
		return nil, err
	}
	return hookedMountable{mountable, func(mounts []mount.Mount) ([]mount.Mount, func(), error) {
		released, err := w.step.watch(ctx, mounts, w.isRoot)
		if err != nil {
			return nil, nil, err
		}
		return w.step.withOneDevice(mounts), released, nil
	}}, nil
}
