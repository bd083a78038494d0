package server

import (
	"context"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// idleLifetime is how long a layer that is not mounted stays in memory.
const idleLifetime = 2 * time.Minute

func (srv *server) dropAllBut(_ context.Context, blobs []digest.Digest) error {
	all := srv.layers
	all.mu.Lock()
	var kept []string
	for _, blob := range blobs {
		kept = append(kept, blob.String())
	}
	for _, l := range all.layers {
		l.unwanted = !slices.Contains(blobs, l.key.Blob)
		kept = append(kept, l.key.Blob.String()) // closing the layer removes its chunks
	}
	for _, s := range all.stacks {
		s.unwanted = s.layer == nil || s.layer.unwanted
	}
	all.cache.RemoveAllBut(kept)
	all.mu.Unlock()
	all.dropIdle()
	return nil
}

func (srv *server) drop(_ context.Context, layers []layer.Layer) error {
	all := srv.layers
	all.mu.Lock()
	for _, described := range layers {
		if l := all.layers[described.Identity()]; l != nil {
			l.unwanted = true
		} else {
			all.cache.Remove(described.Blob.String())
		}
	}
	all.mu.Unlock()
	all.dropIdle()
	return nil
}

func (all *openLayers) holdUntil(o *opening, released <-chan struct{}) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.holdUntilLocked(o, released)
}

// holdUntilLocked is like holdUntil, but the caller must hold the lock.
func (all *openLayers) holdUntilLocked(o *opening, released <-chan struct{}) {
	o.holders++
	o.lastUsed, o.unwanted = time.Now(), false
	go func() {
		<-released
		all.mu.Lock()
		o.holders--
		unwanted := o.unwanted
		all.mu.Unlock()
		if unwanted {
			all.dropIdle()
		}
	}()
}

func (all *openLayers) dropIdle() {
	all.mu.Lock()
	defer all.mu.Unlock()
	for again := true; again; { // dropping a stack can make its parent idle
		again = false
		for key, s := range all.stacks {
			if s.isIdle() {
				delete(all.stacks, key)
				key.hold(-1)
				again = true
			}
		}
	}
	for _, l := range all.layers {
		if l.isIdle() {
			all.dropLayer(l)
		}
	}
}

func (all *openLayers) dropLayer(l *openLayer) {
	if all.layers[l.key] == l {
		delete(all.layers, l.key)
	}
	all.noteWait(l)
	l.abandon()
	unwanted := l.unwanted
	go func() {
		if l.wait(context.Background()) == nil {
			_ = l.Close()
		}
		if unwanted {
			all.cache.Remove(l.key.Blob.String())
		}
	}()
}
