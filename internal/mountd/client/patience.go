package client

import (
	"context"
	"time"
)

// briefWait is how long to wait for an optional call that the server answers from memory.
const briefWait = 250 * time.Millisecond

// waitBriefly runs call, but waits at most briefWait for it, and returns nil if the call is still running then. It
// does not wait at all while an earlier call is overdue. A stopped or hung server therefore blocks only the readers
// of its layers, and only until the server is replaced.
func (p *process) waitBriefly(ctx context.Context, call func(context.Context) error) error {
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), hungAfter)
		defer cancel()
		err = call(ctx)
		if err != nil && ctx.Err() != nil {
			p.killAsHung()
		}
	}()
	if p.overdue.Load() > 0 {
		return nil
	}
	select {
	case <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(briefWait):
	}
	p.overdue.Add(1)
	go func() {
		<-done
		p.overdue.Add(-1)
	}()
	return nil
}
