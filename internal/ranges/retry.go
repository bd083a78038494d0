package ranges

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"
)

// Retry retries a call other than a range read, such as an upload, through the same faults as a [Blob] does.
type Retry struct {
	// Host names the server in messages such as "waiting for …".
	Host string
	// Patience is how long to retry, counted from the first failure. While the response is 429, Throttled
	// applies instead if it is longer.
	Patience, Throttled time.Duration
	// Waiting, if not nil, is called when the call has been failing for a while.
	Waiting func(ctx context.Context, wait Wait) (over func())
}

// Briefly returns a copy with [Brief] patience.
func (r Retry) Briefly() Retry {
	r.Patience = Brief(r.Patience)
	return r
}

// Attempt makes one attempt at a call. It must call moved whenever it transfers bytes, because an attempt times
// out only when it makes no progress.
type Attempt func(ctx context.Context, moved func()) error

// Do runs attempt until it succeeds, fails permanently or runs out of time. It returns the last attempt's error.
func (r Retry) Do(ctx context.Context, attempt Attempt) error {
	var shown notice
	defer shown.stop()
	var firstFailure time.Time
	for failures, badAnswers := 0, 0; ; failures++ {
		err := untilStalled(ctx, max(defaultStall, r.Patience/2), attempt)
		if errors.As(err, new(badAnswer)) {
			badAnswers++
		}
		if err == nil || ctx.Err() != nil || isFinal(err) || badAnswers == maxBadAnswers {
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

func untilStalled(ctx context.Context, limit time.Duration, attempt Attempt) error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	watchdog := time.AfterFunc(limit, func() { abort(stallError(limit)) })
	defer watchdog.Stop()
	err := attempt(ctx, func() { watchdog.Reset(limit) })
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
