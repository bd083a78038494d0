package cachemounts

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/moby/buildkit/cache"
	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// mount tracks one of BuildKit's cache mount records.
//
// Exports and idle work must not open the record, because a step that finds it open creates a new, empty mount for itself.
type mount struct {
	manager *Manager
	record  cache.RefMetadata
	isNew   atomic.Bool // set until the mount is filled, or no stored copy is found
	name    atomic.Pointer[storedmount.Name]
	resets  atomic.Int64 // how often the mount has been emptied
	// released is when the last step ended. BuildKit notes that too, but late and in no fixed order.
	released atomic.Pointer[time.Time]
	// killed is when a step that could write to the mount was last killed.
	killed atomic.Pointer[time.Time]
	// suspicion is set if a step has written to the mount after a failed read.
	suspicion atomic.Pointer[layer.Error]
	// refilling is held while earlier steps run again.
	refilling *semaphore.Weighted
	noting    sync.Mutex // held while its notes change

	locked chan struct{} // a lock for which a caller can stop waiting
	// Guarded by locked.
	steps          int
	unused         chan struct{} // closed when steps gets to zero
	opens          int64         // how often a step has tried to get the mount
	busySince      time.Time     // zero while steps is
	isExclusive    bool          // the latest step has locked it
	seed           *seed
	known          *storedmount.Known
	extracted      time.Time       // when it was restored by extraction
	damaged        []digest.Digest // packs that no export may refer to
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

// awaitUnused returns once no step is using the mount.
func (m *mount) awaitUnused(ctx context.Context) error {
	if err := m.lock(ctx); err != nil {
		return err
	}
	steps, unused := m.steps, m.unused
	m.unlock()
	if steps == 0 {
		return nil
	}
	select {
	case <-unused:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (m *mount) withLock(ctx context.Context, do func() error) error {
	if err := m.lock(ctx); err != nil {
		return err
	}
	defer m.unlock()
	return do()
}

// ifUnused is like withLock, but returns errInUse if a step is using the mount.
func (m *mount) ifUnused(ctx context.Context, do func() error) error {
	return m.withLock(ctx, func() error {
		if m.steps > 0 {
			return errInUse
		}
		return do()
	})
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
