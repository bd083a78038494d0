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
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/prefetch"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

// Watched returns a Start that fails the step as soon as a read from one of its layers fails. Otherwise the command
// could ignore the error and exit with 0, and its result would be cached.
func (w *Worker) Watched(of builds.Step, start compat.Start) compat.Start {
	return func(ctx context.Context, c compat.Container) (resourcestypes.Recorder, error) {
		s := &step{
			worker: w, meter: w.startMeter(), written: map[string]bool{},
			programs: programsNamedBy(c.Process.Meta), command: profiles.CommandOf(c.Process.Meta.Args),
		}
		defer s.meter.charge(ctx, of)
		s.running, s.cancel = context.WithCancelCause(ctx)
		s.is32Bit.Store(builds.Has32BitImage(ctx))
		c.Mounts = slices.Clone(c.Mounts)
		for i, m := range c.Mounts {
			if m.Src != nil {
				c.Mounts[i].Src = watchedSource{m.Src, s, i == 0}
			}
		}
		recorder, err := start(s.running, c)
		onlyMountsFailed, failure := s.end()
		if failure != nil {
			// Drop err: it is a cancellation, which would make the solver run the step again.
			isUndone := onlyMountsFailed && !c.IsInteractive() && s.undoWrites() == nil
			return recorder, StoppedError{failure, isUndone}
		}
		if err == nil {
			for _, run := range s.runs {
				run.Succeeded()
			}
		}
		return recorder, err
	}
}

// StoppedError is the error of a step that was stopped because a read failed.
type StoppedError struct {
	error
	// CanRunAgain is set if only stored cache mounts have failed, and the step's root is as it was before the step.
	CanRunAgain bool
}

func (e StoppedError) Unwrap() error { return e.error }

// step watches the lazy layers of one container.
type step struct {
	worker   *Worker
	meter    *stepMeter
	running  context.Context
	cancel   context.CancelCauseFunc
	programs []string
	command  profiles.Command
	is32Bit  atomic.Bool

	mu      sync.Mutex
	watches []watch
	runs    []prefetch.Run
	failure error
	// onlyMountsFailed is set if every failed read was from a stored cache mount.
	onlyMountsFailed bool
	written          map[string]bool // upper directories
}

// stepKey is the context key that passes a step to the snapshotter for its writable mounts. BuildKit mounts a writable
// snapshot itself, before the executor sees it. See compat's TestAssumeAWritableOverlayIsShownAsABindMountFromThePool.
type stepKey struct{}

func stepOf(ctx context.Context) *step {
	s, _ := ctx.Value(stepKey{}).(*step)
	return s
}

type watch struct {
	server mountclient.Instance
	stop   func()
}

// watch monitors the lazy layers behind one of the container's mounts. released may be nil.
func (s *step) watch(ctx context.Context, mounts []mount.Mount, isRoot bool) (released func(), err error) {
	if len(mounts) == 1 {
		if lazy, ok := s.worker.cacheMounts.Load(mounts[0].Source); ok {
			s.watchCacheMount(lazy)
			return nil, nil
		}
	}
	uses, err := s.worker.writable.behind(mounts)
	if err != nil {
		return nil, err
	}
	direct, release, err := s.worker.mountLowers(mounts)
	if err != nil {
		return nil, err
	}
	release() // the snapshotter's own hook keeps the layers mounted
	if direct != nil {
		uses = append(uses, direct)
	}
	for _, u := range uses {
		s.addWatch(u.server, s.worker.server.Watch(u.Dirs, s.fail), u.Chain)
		s.worker.localCopies.Step(s.running, u.Chain)
	}
	if len(uses) == 0 {
		return nil, nil
	}
	var startupFiles []string
	if isRoot {
		startupFiles = prefetch.StartupFiles
	}
	run, err := s.worker.profiler.Begin(ctx, s.command, uses[0].Chain, startupFiles)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	s.runs = append(s.runs, run)
	s.mu.Unlock()
	if !isRoot || direct != nil || !run.HasProfile {
		return nil, nil
	}
	return s.worker.server.Warm(mounts[0].Source, uses[0].Dirs), nil
}

func (s *step) addWatch(server mountclient.Instance, stopFailures func(), chain layer.Chain) {
	s.meter.include(chain)
	stopWaits := s.worker.waits.Show(s.running, chain.Has)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watches = append(s.watches, watch{server, func() {
		stopFailures()
		stopWaits()
	}})
}

func (s *step) fail(cause *layer.Error) { s.stop(cause, false) }

func (s *step) stop(cause *layer.Error, isOfCacheMount bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure == nil || s.onlyMountsFailed && !isOfCacheMount {
		s.failure, s.onlyMountsFailed = readFailed(cause), isOfCacheMount
		s.cancel(s.failure)
	}
}

func (s *step) end() (onlyMountsFailed bool, failure error) {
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
	return s.onlyMountsFailed, s.failure
}

// watchedSource lets the step see the mounts when the executor makes them.
type watchedSource struct {
	executor.Mountable
	step   *step
	isRoot bool
}

func (w watchedSource) Mount(ctx context.Context, readonly bool) (executor.MountableRef, error) {
	if !readonly {
		ctx = context.WithValue(ctx, stepKey{}, w.step)
	}
	mountable, err := w.Mountable.Mount(ctx, readonly)
	if err != nil {
		return nil, err
	}
	return compat.WithMountHook(mountable, func(mounts []mount.Mount) ([]mount.Mount, func(), error) {
		released, err := w.step.watch(ctx, mounts, w.isRoot)
		if err != nil {
			return nil, nil, err
		}
		return w.step.withOneDevice(mounts), released, nil
	}), nil
}
