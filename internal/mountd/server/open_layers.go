package server

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// openLayers opens each layer and each stack once, however many builds and snapshots want it.
type openLayers struct {
	daemon   protocol.Peer
	cache    *fetch.Cache
	stateDir string

	mu     sync.Mutex
	layers map[layer.Layer]*openLayer
	stacks map[stackKey]*stack
	waits  map[digest.Digest]time.Duration // wait times that the daemon has not collected yet
}

// stack is one layer on top of one particular parent. The resulting tree depends on both.
type stack struct {
	opening
	stackKey
	tree *fs.Tree
}

type stackKey struct {
	parent *stack
	// One of these is set.
	layer     *openLayer
	extracted string
}

func newOpenLayers(daemon protocol.Peer, cache *fetch.Cache, stateDir string) *openLayers {
	return &openLayers{
		daemon: daemon, cache: cache, stateDir: stateDir,
		layers: map[layer.Layer]*openLayer{}, stacks: map[stackKey]*stack{}, waits: map[digest.Digest]time.Duration{},
	}
}

// layer starts opening a layer, and keeps it open until ctx ends. A download is abandoned once the contexts of all
// its callers have ended. An index is small, so its fetch is never abandoned.
func (all *openLayers) layer(ctx context.Context, described layer.Layer) *openLayer {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.layerLocked(ctx, described)
}

func (all *openLayers) layerLocked(ctx context.Context, described layer.Layer) *openLayer {
	l := all.layers[described.Identity()]
	if l == nil || l.worthRetrying() {
		shared, abandon := context.WithCancel(context.Background())
		l = &openLayer{
			opening: opening{ready: make(chan struct{})}, key: described.Identity(), abandon: abandon,
			source: protocol.BlobSource{Daemon: all.daemon, Blob: described.Blob},
		}
		all.layers[l.key] = l
		go l.open(shared, described, all)
	}
	all.holdUntilLocked(&l.opening, ctx.Done())
	if described.IsStreamed() && !l.isReady() {
		l.callers++
		context.AfterFunc(ctx, func() {
			all.mu.Lock()
			defer all.mu.Unlock()
			l.callers--
			if l.callers == 0 && !l.isReady() {
				all.dropLayer(l)
			}
		})
	}
	return l
}

// findLazy returns a layer only if it is lazy and open already.
func (all *openLayers) findLazy(described layer.Layer) *openLayer {
	all.mu.Lock()
	defer all.mu.Unlock()
	if l := all.layers[described.Identity()]; l != nil && l.hasChunks() {
		return l
	}
	return nil
}

// chain returns a chain's stacks, and starts opening all missing layers in parallel.
func (all *openLayers) chain(ctx context.Context, chain layer.Chain) []*stack {
	all.mu.Lock()
	defer all.mu.Unlock()
	found := make([]*stack, len(chain))
	var below *stack
	for i, described := range chain {
		key := stackKey{parent: below, extracted: described.Dir}
		if described.Kind != layer.KindDirectory {
			key.layer = all.layerLocked(ctx, described)
		}
		s := all.stacks[key]
		if s == nil {
			s = &stack{opening: opening{ready: make(chan struct{})}, stackKey: key}
			all.stacks[key] = s
			key.hold(+1)
			go func() {
				defer close(s.ready)
				s.tree, s.err = key.build()
			}()
		}
		all.holdUntilLocked(&s.opening, ctx.Done())
		found[i], below = s, s
	}
	return found
}

func (k stackKey) hold(change int) {
	if k.parent != nil {
		k.parent.holders += change
	}
	if k.layer != nil {
		k.layer.holders += change
	}
}

func (k stackKey) build() (*fs.Tree, error) {
	var below *fs.Tree
	if k.parent != nil {
		if err := k.parent.wait(context.Background()); err != nil {
			return nil, err
		}
		below = k.parent.tree
	}
	if k.layer == nil {
		return fs.Extracted(below, k.extracted)
	}
	if err := k.layer.wait(context.Background()); err != nil {
		return nil, err
	} else if k.layer.isPack {
		return nil, fmt.Errorf("layer %s %w: it is also a cache mount's pack", k.layer.key.Blob, index.ErrUnsupported)
	}
	return fs.Stack(below, k.layer.Layer)
}
