package server

import (
	"context"
	"time"

	"github.com/opencontainers/go-digest"
)

func (srv *server) waits(context.Context, struct{}) (map[digest.Digest]time.Duration, error) {
	all := srv.layers
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, l := range all.layers {
		all.noteWait(l)
	}
	waits := all.waits
	all.waits = map[digest.Digest]time.Duration{}
	return waits, nil
}

// noteWait adds the layer's recent wait time to all.waits. The caller must hold the lock.
func (all *openLayers) noteWait(l *openLayer) {
	if l.hasChunks() {
		if wait := l.Chunks().TakeWaited(); wait > 0 {
			all.waits[l.key.Blob] += wait
		}
	}
}
