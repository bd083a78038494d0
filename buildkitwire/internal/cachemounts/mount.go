package cachemounts

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/cachemount"
	"github.com/lazylayer/lazylayer/internal/compat"
)

// mount tracks one of BuildKit's cache mount records.
//
// The turn channel is the mount's lock. Exports and idle work hold this lock to keep steps out. They must not open
// the record for that purpose, because a step that finds the record open creates a new, empty mount for itself.
type mount struct {
	manager *Manager
	record  cache.RefMetadata
	isNew   atomic.Bool // set until the mount is filled, or no stored copy is found
	name    atomic.Pointer[cachemount.Name]

	turn chan struct{}
	// Guarded by turn.
	steps   int
	unused  chan struct{} // closed when steps gets to zero
	seed    *seed
	overlay *lazyworker.Overlay
	known   cachemount.Known
	hashing *hashing
	since   time.Time // when its files were last extracted or stored
}

func newMount(manager *Manager, record cache.RefMetadata) *mount {
	return &mount{manager: manager, record: record, turn: make(chan struct{}, 1)}
}

func (m *mount) takeTurn(ctx context.Context) error {
	select {
	case m.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (m *mount) endTurn() { <-m.turn }

// takeTurnWhen locks the mount once no step is using it or isReady returns true.
func (m *mount) takeTurnWhen(ctx context.Context, isReady func() bool) error {
	for {
		if err := m.takeTurn(ctx); err != nil || m.steps == 0 || isReady() {
			return err
		}
		unused := m.unused
		m.endTurn()
		select {
		case <-unused:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// takeTurnAlone locks the mount once no step is using it.
func (m *mount) takeTurnAlone(ctx context.Context) error {
	return m.takeTurnWhen(ctx, func() bool { return false })
}

// tryAlone locks the mount only if it is unlocked and no step is using it. It never waits.
func (m *mount) tryAlone() bool {
	select {
	case m.turn <- struct{}{}:
		if m.steps == 0 {
			return true
		}
		m.endTurn()
	default:
	}
	return false
}

// open prepares the mount for a step. It returns the overlay directory that the step should get, or "" if the step
// should get the same directory as in stock.
func (m *mount) open(ctx context.Context, sessions session.Group) (overlay string, release func() error, err error) {
	// If a read from the overlay has failed, the steps that use it are being stopped. Wait until they have ended.
	if err := m.takeTurnWhen(ctx, func() bool { return m.overlay == nil || m.overlay.Failure() == nil }); err != nil {
		return "", nil, err
	}
	defer m.endTurn()
	users := m.manager.buildsOf(sessions)
	if m.steps == 0 {
		m.stopHashing()
		if err := m.prepare(ctx, sessions, users); err != nil {
			return "", nil, fmt.Errorf("cache mount %s: %w", m.label(), err)
		}
		m.unused = make(chan struct{})
	}
	m.steps++
	for _, b := range users {
		b.noteOpened(ctx, m, sessions)
	}
	if m.overlay != nil {
		overlay = m.overlay.Dir
	}
	return overlay, sync.OnceValue(func() error { return m.close(context.WithoutCancel(ctx)) }), nil
}

// prepare fails only if the step is cancelled, or the mount cannot even be emptied.
func (m *mount) prepare(ctx context.Context, sessions session.Group, users []*Build) error {
	if err := m.resume(ctx, users); err != nil {
		return err
	}
	if err := m.startIfNew(ctx, sessions); err != nil || m.seed == nil {
		return err
	}
	err := m.seed.mountOverlay(ctx, m)
	if err == nil || ctx.Err() != nil {
		return err
	}
	warn(ctx, users, "cache mount "+m.label()+" starts empty", err)
	return m.empty(ctx)
}

func (m *mount) close(ctx context.Context) error {
	_ = m.takeTurn(ctx) // cannot fail, because ctx is never cancelled
	defer m.endTurn()
	if m.steps--; m.steps > 0 {
		return nil
	}
	defer close(m.unused)
	var failure error
	if m.overlay != nil {
		failure, m.overlay = m.overlay.Unmount(), nil
	}
	var users []*Build
	for _, b := range m.manager.running.Range {
		if b.hasOpened(m) {
			users = append(users, b)
		}
		if failure != nil {
			b.distrust(m.seed.Blobs()...)
		}
	}
	if failure == nil {
		m.startHashing(users)
		return nil
	}
	warn(ctx, users, "cache mount "+m.label()+" is dropped, since a read from it failed", failure)
	return m.discard(ctx)
}

// label returns the mount's name for messages.
func (m *mount) label() string {
	if name := m.name.Load(); name != nil {
		return name.String()
	}
	return cachemount.Name{ID: m.id()}.String()
}

func (m *mount) id() string {
	id, _ := compat.CacheMountID(m.record)
	return id
}

var errGone = errors.New("it has been pruned")

// checkExists returns an error if the mount has been pruned. Call it after reading the mount's files. BuildKit
// removes a record before its files, so if the record still exists, pruning did not affect the read.
func (m *mount) checkExists(ctx context.Context) error {
	records, err := compat.CacheMounts(ctx, m.manager.Records)
	for _, record := range records {
		if record.ID() == m.record.ID() {
			return nil
		}
	}
	return errors.Join(errGone, err)
}
