package ranges

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"
)

// Retry makes a call that reads no range, such as an upload, outlast the same faults as a [Blob] does.
type Retry struct {
	// Host says who answers, as in "waiting for …".
	Host string
	// Patience counts from the first failure. Throttled takes its place, if it is longer, while the answer is 429.
	Patience, Throttled time.Duration
	// Waiting, unless it is nil, is called when the call has been failing for a while.
	Waiting func(ctx context.Context, wait Wait) (over func())
}

// Briefly returns a copy with [Brief] patience.
func (r Retry) Briefly() Retry {
	r.Patience = Brief(r.Patience)
	return r
}

// Attempt is one try. It calls moved whenever bytes have, since only silence is a reason to end it.
type Attempt func(ctx context.Context, moved func()) error

// Do returns the error of the last attempt.
func (r Retry) Do(ctx context.Context, attempt Attempt) error {
	var shown notice
	defer shown.stop()
	var firstFailure time.Time
	for failures, doubts := 0, 0; ; failures++ {
		err := untilSilent(ctx, max(defaultStall, r.Patience/2), attempt)
		if errors.As(err, new(doubtful)) {
			doubts++
		}
		if err == nil || ctx.Err() != nil || isFinal(err) || doubts == maxDoubts {
			return err
		}
		if failures == 0 {
			firstFailure = time.Now()
		}
		patience, waited, pause := r.Patience, time.Since(firstFailure), max(DelayOf(err), backoff(failures))
		if StatusOf(err) == http.StatusTooManyRequests {
			patience = max(patience, r.Throttled)
		}
		if waited+pause > patience {
			return fmt.Errorf("%w (giving up after %s)", err, waited.Round(time.Second))
		}
		shown.set(ctx, r.Waiting, waitFor(r.Host, err))
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func untilSilent(ctx context.Context, limit time.Duration, attempt Attempt) error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	watchdog := time.AfterFunc(limit, func() { abort(silence(limit)) })
	defer watchdog.Stop()
	err := attempt(ctx, func() { watchdog.Reset(limit) })
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
