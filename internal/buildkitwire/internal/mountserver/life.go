package mountserver

import (
	"context"
	"time"
)

// Life is one run of the child. An overlay that was mounted during one is
// useless in the next.
type Life struct{ process *process }

// Check returns an error if the child has died, even just now. Failed reads
// need no such call: they are reported before they return.
func (l Life) Check() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	// The ping alone would not do: a successor answers on the same socket.
	if _, err := methodPing.call(ctx, l.process.peer, nothing{}); err == nil && !l.process.hasEnded() {
		return nil
	}
	l.process.kill()
	return l.process.death
}

// Guard returns a check that fails if the child has died since, with layers mounted.
// Not every reader notices: overlayfs takes a directory whose attributes it cannot
// read for one that is not opaque, and shows what that was meant to hide.
func (c *Client) Guard() (check func() error) {
	before := c.lastLost.Load()
	return func() error {
		c.Settle()
		if lost := c.lastLost.Load(); lost != before {
			return lost.death
		}
		return nil
	}
}

// Settle returns once any death of the child has been reported.
func (c *Client) Settle() {
	c.mu.Lock()
	p := c.current
	c.mu.Unlock()
	for range p.mounted.Range {
		if !p.hasEnded() {
			_ = Life{p}.Check()
		}
		return
	}
}
