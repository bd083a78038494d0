package cachemounts

// This file runs the steps that have cache mounts.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/moby/buildkit/cache"
	gatewayapi "github.com/moby/buildkit/frontend/gateway/pb"
	"github.com/moby/buildkit/util/bklog"

	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/executor"
	resourcestypes "github.com/moby/buildkit/executor/resources/types"
	"github.com/moby/buildkit/session"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// Runner runs one step's container.
type Runner struct {
	*Manager
	// HookedRecords is the cache manager that BuildKit's steps use.
	HookedRecords cache.Manager
	Start         compat.Start
}

// attempt is one start of a container. The mounts find it in their context.
type attempt struct {
	compat.Container
	sessions session.Group
	view     func() (inputs.View, error)
	// isRepeat is set for a step that has succeeded before, and runs only to fill a mount again.
	isRepeat    bool
	command     inputs.Command
	fingerprint func() steplist.Hash
	opened      []openedMount
	// offers has an entry for each opened mount whose inputs are tracked, by the ID of its record.
	offers map[string]offer
}

// canStartAgain is false for a mount that is opened outside any container.
func (a *attempt) canStartAgain() bool { return len(a.Mounts) > 0 && !a.IsInteractive() }

// targetsOf returns where the container has a cache mount.
func (a *attempt) targetsOf(m *mount) (targets []string) {
	for _, stepMount := range a.Mounts {
		if ref, _ := compat.RefOf(stepMount); ref != nil && ref.ID() == m.record.ID() {
			targets = append(targets, stepMount.Dest)
		}
	}
	return targets
}

type attemptKey struct{}

// Run needs the container's mounts as BuildKit made them.
func (r Runner) Run(ctx context.Context, c compat.Container) (resourcestypes.Recorder, error) {
	if !slices.ContainsFunc(c.Mounts, isCacheMount) {
		return r.Start(ctx, c)
	}
	return r.run(ctx, c, nil)
}

func isTimedCacheMount(m executor.Mount) bool { return isCacheMount(m) && mayCompareTimes(m.Dest) }

func isCacheMount(m executor.Mount) bool {
	ref, _ := compat.RefOf(m)
	return ref != nil && ref.GetRecordType() == client.UsageRecordTypeCacheMount
}

// run starts the container as often as its cache mounts make necessary. repeated is nil for a step's first run.
func (r Runner) run(ctx context.Context, c compat.Container, repeated *writer) (resourcestypes.Recorder, error) {
	_, sessions := compat.RefOf(c.Mounts[0])
	view := sync.OnceValues(func() (inputs.View, error) { return r.viewOf(ctx, c.Mounts) })
	start := r.Start
	var listing sync.WaitGroup
	if slices.ContainsFunc(c.Mounts, isTimedCacheMount) && slices.ContainsFunc(r.buildsOf(sessions), (*Build).carriesMounts) {
		listing.Go(func() { _, _ = view() }) // while the mounts are restored
		start = r.withEarlierTimes(c)
	}
	var command inputs.Command
	var fingerprint func() steplist.Hash
	if repeated != nil { // ctx then belongs to another step
		fingerprint = func() steplist.Hash { return repeated.fingerprint }
	} else {
		step := compat.StepOf(ctx)
		command = r.commandOfStep(step)
		fingerprint = sync.OnceValue(func() steplist.Hash { return fingerprintOf(ctx, step, r.buildsOf(sessions)...) })
		listing.Go(func() { fingerprint() })
	}
	for {
		a := &attempt{Container: c, sessions: sessions, view: view, isRepeat: repeated != nil, command: command, fingerprint: fingerprint}
		recorder, err := start(context.WithValue(ctx, attemptKey{}, a), c)
		r.noteOverwritten(context.WithoutCancel(ctx), a)
		r.endAttempt(context.WithoutCancel(ctx), a, err)
		listing.Wait() // it holds the root's snapshot, which the next attempt mounts again
		blocked, isBlocked := errors.AsType[blockedError](err)
		stopped, _ := errors.AsType[lazyworker.StoppedError](err)
		switch {
		case err == nil || ctx.Err() != nil:
			return recorder, err
		case isBlocked && errors.Is(err, errInUse):
			err = blocked.awaitUnused(ctx)
		case isBlocked:
			err = r.refill(ctx, blocked.mount, c, sessions)
		case stopped.CanRunAgain:
			builds.Show(ctx, "the step runs again, without a stored cache mount that could not be read")
			err = nil
		default:
			return recorder, r.withRetryText(a, err)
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
	if outcome == nil && !a.isRepeat && !a.IsInteractive() {
		m.noteWriter(a)
	}
	if outcome == nil {
		if err := m.noteWrites(a); err != nil {
			bklog.G(ctx).Warnf("a step with a cache mount may have to run again: %v", err)
		}
	}
	failedRead := layer.ErrorIn(outcome)
	for _, opened := range a.opened {
		if opened.isWritable && wasKilled(outcome) {
			opened.killed.Store(new(time.Now()))
		}
		// A step may take a failed read for an empty file, and leave a wrong output that looks up to date.
		if failedRead != nil && opened.isWritable && errors.As(outcome, new(lazyworker.StoppedError)) {
			opened.suspicion.Store(failedRead)
		}
		opened.close(ctx)
	}
}

// wasKilled reports whether a step may have ended in the middle of a write. A shell reports a signal as a code over 128.
func wasKilled(outcome error) bool {
	const lastOwnCode = 128
	exit, hasExited := errors.AsType[*gatewayapi.ExitError](outcome)
	return outcome != nil && !errors.As(outcome, new(blockedError)) && (!hasExited || exit.ExitCode > lastOwnCode)
}
