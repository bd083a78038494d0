package fetch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"time"
)

// retryPolicy measures stalls, not total time: any byte renews the allowance.
type retryPolicy struct {
	attempts     int
	firstBackoff time.Duration
	stall        time.Duration // silence that ends one attempt
	patience     time.Duration // silence after which no attempt is started
}

var defaultRetryPolicy = retryPolicy{attempts: 6, firstBackoff: 100 * time.Millisecond, stall: 10 * time.Second, patience: 25 * time.Second}

// permanentError is an answer that asking again will not change.
type permanentError struct{ error }

func (e permanentError) Unwrap() error { return e.error }

// throttledError carries a Retry-After.
type throttledError struct {
	error
	wait time.Duration
}

func (e throttledError) Unwrap() error { return e.error }

// Resuming returns a Source that goes on where a range of source breaks off or
// stalls, as [Client.Registry] does. An error of source's ReadRange itself is final.
func Resuming(source Source) Source { return retrySource{finalSource{source}, defaultRetryPolicy} }

type finalSource struct{ Source }

func (s finalSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	body, err := s.Source.ReadRange(ctx, offset, length)
	if err != nil && ctx.Err() == nil {
		err = permanentError{err}
	}
	return body, err
}

// retrySource resumes a range where it broke off.
type retrySource struct {
	source Source
	policy retryPolicy
}

func (s retrySource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	return s.open(ctx, offset, length), nil
}

// open makes no request: the first Read does.
func (s retrySource) open(ctx context.Context, offset, length int64) io.ReadCloser {
	return &resumingReader{retrySource: s, ctx: ctx, offset: offset, end: offset + length}
}

type resumingReader struct {
	retrySource
	ctx         context.Context
	offset, end int64

	// The attempt under way, if any.
	attempt  context.Context
	abort    context.CancelCauseFunc
	watchdog *time.Timer
	body     io.ReadCloser
}

func (r *resumingReader) Read(dest []byte) (int, error) {
	if r.offset == r.end {
		return 0, io.EOF
	}
	if len(dest) == 0 {
		return 0, nil
	}
	dest = dest[:min(int64(len(dest)), r.end-r.offset)]
	deadline := time.Now().Add(r.policy.patience)
	for attempt := 1; ; attempt++ {
		n, err := r.readOnce(dest)
		r.offset += int64(n)
		if err != nil {
			r.endAttempt()
		}
		if n > 0 {
			return n, nil
		}
		if r.ctx.Err() != nil || errors.As(err, &permanentError{}) {
			return 0, err
		}
		backoff := r.policy.firstBackoff << (attempt - 1)
		backoff = backoff/2 + rand.N(backoff)
		if throttled, ok := errors.AsType[throttledError](err); ok {
			backoff = max(backoff, throttled.wait)
		}
		if attempt == r.policy.attempts || time.Until(deadline) < backoff {
			return 0, fmt.Errorf("%w (attempt %d, giving up)", err, attempt)
		}
		select {
		case <-time.After(backoff):
		case <-r.ctx.Done():
			return 0, context.Cause(r.ctx)
		}
	}
}

func (r *resumingReader) readOnce(dest []byte) (n int, err error) {
	if r.attempt == nil {
		attempt, abort := context.WithCancelCause(r.ctx)
		r.attempt, r.abort = attempt, abort
		r.watchdog = time.AfterFunc(r.policy.stall, func() { abort(fmt.Errorf("no data for %s", r.policy.stall)) })
		r.body, err = r.source.ReadRange(attempt, r.offset, r.end-r.offset)
	}
	for n == 0 && err == nil {
		// The watchdog runs only here: a slow consumer is no stall.
		r.watchdog.Reset(r.policy.stall)
		n, err = r.body.Read(dest)
	}
	r.watchdog.Stop()
	if errors.Is(err, io.EOF) {
		err = fmt.Errorf("the response was cut short: %s", err.Error()) // not wrapped: this is no clean end
	}
	if cause := context.Cause(r.attempt); err != nil && cause != nil && !errors.Is(err, cause) {
		err = fmt.Errorf("%w: %w", cause, err)
	}
	return n, err
}

func (r *resumingReader) endAttempt() {
	if r.body != nil {
		_ = r.body.Close()
	}
	if r.abort != nil {
		r.abort(nil)
	}
	r.attempt, r.abort, r.body = nil, nil, nil
}

func (r *resumingReader) Close() error {
	r.endAttempt()
	return nil
}
