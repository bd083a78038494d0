package cachemounts

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/moby/buildkit/cache"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// mount tracks one of BuildKit's cache mount records.
//
// Exports and idle work hold the mount's lock to keep steps out. They must not open
// the record for that purpose, because a step that finds the record open creates a new, empty mount for itself.
type mount struct {
	manager *Manager
	record  cache.RefMetadata
	isNew   atomic.Bool // set until the mount is filled, or no stored copy is found
	name    atomic.Pointer[storedmount.Name]
	resets  atomic.Int64 // how often the mount has been emptied
	// suspicion is set if a step has written to the mount after a failed read.
	suspicion atomic.Pointer[layer.Error]
	// refilling is held while earlier steps run again.
	refilling *semaphore.Weighted
	noting    sync.Mutex // held while its notes change

	locked chan struct{} // a lock for which a caller can stop waiting
	// Guarded by locked.
	steps          int
	unused         chan struct{} // closed when steps gets to zero
	seed           *seed
	overlay        *lazyworker.Overlay
	known          storedmount.Known
	hashing        *hashing
	since          time.Time // when its files were last extracted or stored
	ages           ages
	inputs         *inputs.Record
	areInputsSaved bool
}

func newMount(manager *Manager, record cache.RefMetadata) *mount {
	return &mount{manager: manager, record: record, locked: make(chan struct{}, 1), refilling: semaphore.NewWeighted(1)}
}

func (m *mount) lock(ctx context.Context) error {
	select {
	case m.locked <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (m *mount) unlock() { <-m.locked }

// lockUnused locks the mount once no step is using it.
func (m *mount) lockUnused(ctx context.Context) error {
	for {
		if err := m.lock(ctx); err != nil || m.steps == 0 {
			return err
		}
		unused := m.unused
		m.unlock()
		select {
		case <-unused:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (m *mount) awaitUnused(ctx context.Context) error {
	err := m.lockUnused(ctx)
	if err == nil {
		m.unlock()
	}
	return err
}

// tryLockUnused locks the mount only if it is unlocked and no step is using it. It never waits.
func (m *mount) tryLockUnused() bool {
	select {
	case m.locked <- struct{}{}:
		if m.steps == 0 {
			return true
		}
		m.unlock()
	default:
	}
	return false
}

// label returns the mount's name for messages.
func (m *mount) label() string {
	if name := m.name.Load(); name != nil {
		return name.String()
	}
	return storedmount.Name{ID: m.id()}.String()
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
