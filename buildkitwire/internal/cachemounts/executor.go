package cachemounts

// This file runs the steps that have cache mounts.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/executor"
	resourcestypes "github.com/moby/buildkit/executor/resources/types"
	"github.com/moby/buildkit/session"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// WrapExecutor returns the executor to use instead of the worker's own. It must be the outermost wrapper, because it
// needs the mounts as BuildKit made them.
func (m *Manager) WrapExecutor(inner executor.Executor) executor.Executor {
	return mountsExecutor{inner, m}
}

type mountsExecutor struct {
	executor.Executor
	manager *Manager
}

// container is the arguments of one call to Run.
type container struct {
	id string
	// mounts has the root first.
	mounts  []executor.Mount
	process executor.ProcessInfo
	started chan<- struct{}
}

// isInteractive is true for a container that a client talks to. It cannot be started twice.
func (c container) isInteractive() bool { return c.started != nil || c.process.Stdin != nil }

// attempt is one start of a container. The mounts find it in their context.
type attempt struct {
	container
	sessions session.Group
	view     func() (inputs.View, error)
	// isRepeat is set for a step that has succeeded before, and runs only to fill a mount again.
	isRepeat bool
	opened   []openedMount
}

// canStartAgain is false for a mount that is opened outside any container.
func (a *attempt) canStartAgain() bool { return len(a.mounts) > 0 && !a.isInteractive() }

// targetsOf returns where the container has a cache mount.
func (a *attempt) targetsOf(m *mount) (targets []string) {
	for _, stepMount := range a.mounts {
		if ref, _ := compat.RefOf(stepMount); ref != nil && ref.ID() == m.record.ID() {
			targets = append(targets, stepMount.Dest)
		}
	}
	return targets
}

type attemptKey struct{}

func (e mountsExecutor) Run(ctx context.Context, id string, root executor.Mount, mounts []executor.Mount,
	process executor.ProcessInfo, started chan<- struct{},
) (resourcestypes.Recorder, error) {
	if !slices.ContainsFunc(mounts, isCacheMount) {
		return e.Executor.Run(ctx, id, root, mounts, process, started)
	}
	return e.run(ctx, container{id, append([]executor.Mount{root}, mounts...), process, started}, false)
}

func isCacheMount(m executor.Mount) bool {
	ref, _ := compat.RefOf(m)
	return ref != nil && ref.GetRecordType() == client.UsageRecordTypeCacheMount
}

// run starts the container as often as its cache mounts make necessary.
func (e mountsExecutor) run(ctx context.Context, c container, isRepeat bool) (resourcestypes.Recorder, error) {
	_, sessions := compat.RefOf(c.mounts[0])
	view := sync.OnceValues(func() (inputs.View, error) { return e.manager.viewOf(ctx, c.mounts) })
	needsView := slices.ContainsFunc(c.mounts, func(m executor.Mount) bool { return isCacheMount(m) && mayCompareTimes(m.Dest) })
	var listing sync.WaitGroup
	if needsView && slices.ContainsFunc(e.manager.buildsOf(sessions), (*Build).carriesMounts) {
		listing.Go(func() { _, _ = view() }) // while the mounts are restored
	}
	for {
		a := &attempt{container: c, sessions: sessions, view: view, isRepeat: isRepeat}
		recorder, err := e.Executor.Run(context.WithValue(ctx, attemptKey{}, a), c.id, c.mounts[0], c.mounts[1:], c.process, c.started)
		e.manager.endAttempt(context.WithoutCancel(ctx), a, err)
		listing.Wait() // it holds the root's snapshot, which the next attempt mounts again
		blocked, isBlocked := errors.AsType[blockedError](err)
		stopped, _ := errors.AsType[lazyworker.StoppedError](err)
		switch {
		case err == nil || ctx.Err() != nil:
			return recorder, err
		case isBlocked && errors.Is(err, errInUse):
			err = blocked.awaitUnused(ctx)
		case isBlocked:
			err = e.refill(ctx, blocked.mount, c, sessions)
		case stopped.CanRunAgain:
			show(ctx, "the step runs again, without a stored cache mount that could not be read")
			err = nil
		default:
			return recorder, e.manager.withRetryText(a, err)
		}
		if recorder != nil {
			recorder.Close()
		}
		if err != nil {
			return nil, err
		}
	}
}

// blockedError means that a container has not started, because one of its mounts is not ready for it. The container
// must release its other mounts while it waits, or two steps could wait for each other.
type blockedError struct {
	*mount
	cause error
}

func (e blockedError) Error() string { return fmt.Sprintf("cache mount %s: %v", e.label(), e.cause) }
func (e blockedError) Unwrap() error { return e.cause }

// endAttempt releases the attempt's mounts. The next step that gets one of them already knows the outcome.
func (m *Manager) endAttempt(ctx context.Context, a *attempt, outcome error) {
	if outcome == nil && !a.isRepeat && !a.isInteractive() {
		m.noteWriter(a)
	}
	failedRead := layer.ErrorIn(outcome)
	for _, opened := range a.opened {
		// A step may take a failed read for an empty file, and leave a wrong output that looks up to date.
		if failedRead != nil && opened.isWritable && errors.As(outcome, new(lazyworker.StoppedError)) {
			opened.suspicion.Store(failedRead)
		}
		opened.close(ctx)
	}
}
