package cachemounts

// This file gives a mount to a step, and takes it back.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/bklog"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// openedMount is one step's hold on a mount.
type openedMount struct {
	*mount
	// resetsAtStart is how often the mount had been emptied by then.
	resetsAtStart int64
	isWritable    bool
	// hasComparedTimes is set if the mount's inputs are tracked, and hasEarlierFiles if an earlier build left files in it.
	hasComparedTimes, hasEarlierFiles bool
	// written tells the journal that the step has stopped writing.
	written func()
}

// open prepares the mount for a step. It returns the directory of a lazy mount, or "" if the step should get the same
// directory as in stock.
func (m *mount) open(ctx context.Context, sessions session.Group, isWritable bool) (lazyDir string, release func(), err error) {
	step, isInContainer := ctx.Value(attemptKey{}).(*attempt)
	if !isInContainer {
		step = &attempt{sessions: sessions}
	}
	lazyDir, err = m.openNow(ctx, step, isWritable)
	for errors.Is(err, errInUse) && !step.canStartAgain() {
		err = m.awaitUnused(ctx)
		if err == nil {
			lazyDir, err = m.openNow(ctx, step, isWritable)
		}
	}
	switch {
	case errors.Is(err, errInUse) || errors.Is(err, errEmptied):
		return "", nil, blockedError{m, err}
	case err != nil:
		return "", nil, fmt.Errorf("cache mount %s: %w", m.label(), err)
	case isInContainer:
		return lazyDir, func() {}, nil // endAttempt releases the mount
	}
	return lazyDir, sync.OnceFunc(func() { step.opened[0].close(context.WithoutCancel(ctx)) }), nil
}

func (m *mount) openNow(ctx context.Context, step *attempt, isWritable bool) (lazyDir string, _ error) {
	if err := m.lock(ctx); err != nil {
		return "", err
	}
	defer m.unlock()
	written, err := m.manager.Journal.Begin(m.record.ID())
	if err != nil {
		return "", err
	}
	m.opens++
	users := m.manager.buildsOf(step.sessions)
	if !slices.ContainsFunc(step.opened, func(opened openedMount) bool { return opened.mount == m }) {
		if err := m.prepare(ctx, step, users); err != nil {
			written()
			return "", err
		}
	}
	m.steps++
	if m.steps == 1 {
		m.unused, m.busySince, m.isExclusive = make(chan struct{}), time.Now(), m.manager.isLockedBy(users, m.id())
	}
	step.opened = append(step.opened, openedMount{
		mount: m, resetsAtStart: m.resets.Load(), isWritable: isWritable, written: written,
		hasComparedTimes: m.inputs != nil, hasEarlierFiles: m.ages.newest != noTime,
	})
	for _, b := range users {
		b.noteOpened(ctx, m, step.sessions)
	}
	if m.seed != nil {
		lazyDir = m.seed.served.Dir
	}
	return lazyDir, nil
}

// prepare fills the mount if it is new, sets its times, and serves it if it is lazy.
func (m *mount) prepare(ctx context.Context, step *attempt, users []*Build) error {
	if m.suspicion.Load() != nil || m.seed.failure() != nil {
		return errInUse // its steps are being stopped, and it will then be emptied
	}
	if m.steps == 0 {
		if err := m.resume(ctx, users); err != nil {
			return err
		}
		if err := m.startIfNew(ctx, step.sessions); err != nil {
			return err
		}
	}
	targets := step.targetsOf(m)
	if err := errors.Join(m.addTargets(targets), m.ageFor(ctx, step, users, targets)); err != nil {
		return err
	}
	if step.canStartAgain() && !step.isRepeat && len(m.lostWriters(users)) > 0 {
		return errEmptied
	}
	if m.steps > 0 {
		return nil
	}
	m.forgetUnreliableStamps(ctx)
	if m.seed == nil {
		return nil
	}
	err := m.seed.begin(ctx, m.manager.Lazy, users)
	if err == nil || ctx.Err() != nil {
		return err
	}
	if err := m.drop(ctx, users, "cache mount "+m.label()+" is dropped, since it cannot be mounted", err); err != nil {
		return err
	}
	return m.prepare(ctx, step, users)
}

// forgetUnreliableStamps makes the next export read every file, if a step could change one without a trace.
func (m *mount) forgetUnreliableStamps(ctx context.Context) {
	if m.known == nil {
		return
	}
	if dir, err := m.directory(ctx); err != nil || !storedmount.ShowsAllWrites(dir.path) {
		m.known = nil
	}
}

func (m openedMount) close(ctx context.Context) {
	defer m.written()
	_ = m.lock(ctx) // cannot fail, because ctx is never cancelled
	defer m.unlock()
	m.steps--
	if m.steps > 0 {
		return
	}
	defer close(m.unused)
	m.ages.lastWrite, m.busySince = time.Now(), time.Time{}
	m.released.Store(new(time.Now().UTC()))
	var failure, err error
	if m.seed != nil {
		failure = m.seed.served.End(ctx)
	}
	users, suspicion := m.manager.openersOf(m.mount), m.suspicion.Swap(nil)
	switch {
	case failure != nil && layer.ErrorIn(failure) == nil:
		warn(ctx, users, "cache mount "+m.label()+" is dropped, since its list of files cannot be saved", failure)
		err = m.discard(ctx)
	case failure != nil:
		err = m.drop(ctx, users, "cache mount "+m.label()+" is dropped, since a read from it failed", failure)
	case suspicion != nil:
		warn(ctx, users, "cache mount "+m.label()+" is dropped, since a step had it open when a read failed", suspicion)
		err = m.discard(ctx)
	}
	if err != nil {
		bklog.G(ctx).Warnf("emptying cache mount %s: %v", m.label(), err)
	}
}

// drop discards a lazy mount whose stored copy has failed.
func (m *mount) drop(ctx context.Context, users []*Build, what string, cause error) error {
	for _, b := range m.manager.running() {
		b.noteFailedRead(m.seed.Stored, cause)
	}
	warn(ctx, users, what, cause)
	return m.discard(ctx)
}
