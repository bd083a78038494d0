package client

import (
	"context"
	"time"

	"github.com/sirupsen/logrus"
)

const (
	// briefWait is for calls that the server answers from memory, and that their callers can do without.
	briefWait = 250 * time.Millisecond
	// hungAfter is how long the server may take over such a call.
	hungAfter = time.Minute
)

// waitBriefly runs call, and returns nil if that is still under way after briefWait, or at once
// if an earlier one is. A server that is stopped or hung thus holds up only those who read its layers,
// and them only until it is replaced.
func (p *process) waitBriefly(ctx context.Context, call func(context.Context) error) error {
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), hungAfter)
		defer cancel()
		if err = call(ctx); err != nil && ctx.Err() != nil {
			logrus.Errorf("the FUSE server has not answered for %s, and is killed", hungAfter)
			p.kill()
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
