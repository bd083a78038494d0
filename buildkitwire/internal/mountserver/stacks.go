package mountserver

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
)

// idleLifetime is how long a layer that is not mounted stays in memory.
const idleLifetime = 2 * time.Minute

// stack is one layer on top of one particular parent: its tree depends on both.
type stack struct {
	key    stackKey
	source fetch.Source

	ready chan struct{}
	layer *fs.Layer
	tree  *fs.Tree
	err   error

	failed atomic.Bool // a read has failed since the blob last answered

	// Guarded by stacks.mu.
	holders  int // mounts, and stacks above
	lastUsed time.Time
}

type stackKey struct {
	parent *stack
	layer  Layer
}

func (s *stack) wait(ctx context.Context) error {
	select {
	case <-s.ready:
		return s.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// recheck asks for a blob that has let a read down, so that one which has gone
// becomes a cache miss and does not fail build after build.
func (s *stack) recheck(ctx context.Context) error {
	if !s.failed.Load() {
		return nil
	}
	if _, err := fetch.ReaderAt(ctx, s.source).ReadAt(make([]byte, 1), s.key.layer.Index.BlobSize-1); err != nil {
		return fmt.Errorf("layer %s: %w", s.key.layer.Blob, err)
	}
	s.failed.Store(false)
	return nil
}

// worthRetrying reports whether opening failed for a reason that may pass.
func (s *stack) worthRetrying() bool {
	select {
	case <-s.ready:
		return s.err != nil && !errors.Is(s.err, index.ErrUnsupported)
	default:
		return false
	}
}

// stacks opens each stack once, however many builds and snapshots want it.
type stacks struct {
	parent peer
	cache  *fetch.Cache

	mu    sync.Mutex
	byKey map[stackKey]*stack
}

func newStacks(parent peer, cache *fetch.Cache) *stacks {
	return &stacks{parent: parent, cache: cache, byKey: map[stackKey]*stack{}}
}

// get returns a chain's stacks, and starts on all missing indexes at once.
func (all *stacks) get(chain Chain) []*stack {
	all.mu.Lock()
	defer all.mu.Unlock()
	found := make([]*stack, len(chain))
	var below *stack
	for i, layer := range chain {
		key := stackKey{below, layer.key()}
		s := all.byKey[key]
		if s != nil && s.worthRetrying() {
			all.drop(s)
			s = nil
		}
		if s == nil {
			s = &stack{key: key, source: parentSource{all.parent, layer.Blob}, ready: make(chan struct{})}
			all.byKey[key] = s
			if below != nil {
				below.holders++
			}
			go all.build(s, layer.Index)
		}
		s.lastUsed = time.Now()
		found[i], below = s, s
	}
	return found
}

func (all *stacks) build(s *stack, ref index.Ref) {
	defer close(s.ready)
	ctx := context.Background() // shared by all who wait; the source bounds it
	if s.layer, s.err = fs.OpenLayer(ctx, s.key.layer.Blob.String(), s.source, ref, all.cache); s.err != nil {
		return
	}
	var below *fs.Tree
	if parent := s.key.parent; parent != nil {
		if s.err = parent.wait(ctx); s.err != nil {
			return
		}
		below = parent.tree
	}
	s.tree, s.err = fs.Stack(below, s.layer)
}

func (all *stacks) holdUntil(s *stack, released <-chan struct{}) {
	all.mu.Lock()
	defer all.mu.Unlock()
	s.holders++
	go func() {
		<-released
		all.mu.Lock()
		defer all.mu.Unlock()
		s.holders--
	}()
}

func (all *stacks) dropIdle() {
	all.mu.Lock()
	defer all.mu.Unlock()
	for again := true; again; { // dropping one can free the one below
		again = false
		for _, s := range all.byKey {
			if s.holders == 0 && time.Since(s.lastUsed) > idleLifetime {
				all.drop(s)
				again = true
			}
		}
	}
}

// drop forgets a stack. Requests that it still has under way run to their end.
func (all *stacks) drop(s *stack) {
	delete(all.byKey, s.key)
	if s.key.parent != nil {
		s.key.parent.holders--
	}
}
