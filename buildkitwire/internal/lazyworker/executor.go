package lazyworker

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/moby/buildkit/executor"
	resourcestypes "github.com/moby/buildkit/executor/resources/types"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/snapshotter"
)

// startupFiles are what runc and a dynamically linked shell read before any
// command runs. Each would otherwise cost a round trip of its own, in turn.
var startupFiles = []string{
	"/etc/passwd", "/etc/group", "/bin/sh", "/etc/ld.so.cache",
	"/lib64/ld-linux-x86-64.so.2", "/lib/x86_64-linux-gnu/libc.so.6", "/lib64/libc.so.6", "/lib/ld-musl-x86_64.so.1",
	"/lib/ld-linux-aarch64.so.1", "/lib/aarch64-linux-gnu/libc.so.6", "/lib/ld-musl-aarch64.so.1",
}

// guardedExecutor fails a step as soon as a read from one of its layers fails.
// The command may ignore the error and exit with 0, and its result would be cached.
type guardedExecutor struct {
	executor.Executor
	layers *Layers
}

func (e guardedExecutor) Run(ctx context.Context, id string, root executor.Mount, mounts []executor.Mount,
	process executor.ProcessInfo, started chan<- struct{},
) (resourcestypes.Recorder, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	s := &step{layers: e.layers, cancel: cancel}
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
	layers *Layers
	cancel context.CancelCauseFunc

	mu      sync.Mutex
	watches []func()
	failure error
}

func (s *step) watch(ctx context.Context, lowers snapshotter.Lowers, isRoot bool) error {
	server := s.layers.server
	stop := server.Watch(lowers.Dirs, s.fail)
	s.mu.Lock()
	s.watches = append(s.watches, stop)
	s.mu.Unlock()
	if isRoot {
		if err := server.Prefetch(ctx, lowers.Chain, startupFiles); err != nil {
			return err
		}
	}
	// Again, now that no death of the server can go unnoticed.
	return server.Mount(ctx, lowers.Chain, lowers.Dirs)
}

func (s *step) fail(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure == nil {
		s.failure = fmt.Errorf("reading a lazy layer failed: %w", cause)
		s.cancel(s.failure)
	}
}

func (s *step) end() error {
	s.mu.Lock()
	watches := s.watches
	s.mu.Unlock()
	if len(watches) > 0 {
		s.layers.server.Settle()
	}
	for _, stop := range watches {
		stop()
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
	mountable, err := w.Mountable.Mount(ctx, readonly)
	if err != nil {
		return nil, err
	}
	return w.step.layers.beforeMount(mountable, func(lowers snapshotter.Lowers) error {
		return w.step.watch(ctx, lowers, w.isRoot)
	}), nil
}
