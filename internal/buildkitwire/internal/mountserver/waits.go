package mountserver

import (
	"context"
	"time"

	"github.com/opencontainers/go-digest"
)

// collectWaits moves what the child has counted into the ledger. It starts no child.
func (c *Client) collectWaits(ctx context.Context) {
	c.mu.Lock()
	p := c.current
	c.mu.Unlock()
	if p.hasEnded() {
		return
	}
	waits, _ := methodWaits.call(ctx, p.peer, nothing{}) // the report then lacks the latest
	for blob, wait := range waits {
		c.ledger.Waited(blob, wait)
	}
}

func (c *child) waits(context.Context, nothing) (map[digest.Digest]time.Duration, error) {
	all := c.shelf
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, l := range all.layers {
		all.noteWait(l)
	}
	waits := all.waits
	all.waits = map[digest.Digest]time.Duration{}
	return waits, nil
}

// noteWait needs the lock.
func (all *shelf) noteWait(l *openLayer) {
	if l.isReady() && l.err == nil && l.key.IsLazy() {
		if wait := l.Chunks().TakeWaited(); wait > 0 {
			all.waits[l.key.Blob] += wait
		}
	}
}
