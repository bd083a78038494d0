package client

import (
	"context"
	"time"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// Instance is one run of the server. An overlay that was mounted during one is
// useless in the next.
type Instance struct{ process *process }

// Check returns nil unless the server has died, even just now. Failed reads
// need no such call: they are reported before they return.
func (i Instance) Check() *layer.Error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	// The ping alone would not do: a successor answers on the same socket.
	if _, err := protocol.Ping.Call(ctx, i.process.Peer, protocol.Nothing{}); err == nil && !i.process.hasEnded() {
		return nil
	}
	i.process.kill()
	return i.process.death
}

// Guard returns a check that fails if the server has died since, with layers mounted.
// Not every reader notices: overlayfs takes a directory whose attributes it cannot
// read for one that is not opaque, and shows what that was meant to hide.
func (c *Client) Guard() (check func() error) {
	before := c.lastLost.Load()
	return func() error {
		c.AwaitDeathReport()
		if lost := c.lastLost.Load(); lost != before {
			return lost.death
		}
		return nil
	}
}

// AwaitDeathReport returns once any death of the server has been reported.
func (c *Client) AwaitDeathReport() {
	c.mu.Lock()
	p := c.current
	c.mu.Unlock()
	for range p.mounted.Range {
		if !p.hasEnded() {
			_ = Instance{p}.Check()
		}
		return
	}
}
