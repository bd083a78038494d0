package ranges

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"
)

// reader reads one range. When an attempt breaks off, the reader resumes from there on whichever route answers.
type reader struct {
	Blob
	ctx                context.Context
	start, offset, end int64

	current *attempt
	// A read keeps its slot between attempts, so that a throttled registry does not get additional reads meanwhile.
	slots       *slots
	releaseSlot func()
}

func (r *reader) Read(dest []byte) (int, error) {
	if r.offset == r.end {
		return 0, io.EOF
	}
	if len(dest) == 0 {
		return 0, nil
	}
	dest = dest[:min(int64(len(dest)), r.end-r.offset)]
	// Each call starts a new search, so receiving any byte restarts the patience timeout.
	s := search{reader: r}
	defer s.stop()
	for {
		if r.current == nil {
			var err error
			if r.current, err = s.findAttempt(); err != nil {
				return 0, err
			}
		}
		n, err := r.current.read(dest, r.Client.Stall)
		r.offset += int64(n)
		switch {
		case r.offset == r.end:
			return n, r.Close()
		case n > 0:
			return n, nil // the next read of the attempt returns any error again
		case r.ctx.Err() != nil:
			return 0, context.Cause(r.ctx)
		}
		s.noteFailure(r.current.route, err)
		r.current.close()
		r.current = nil
	}
}

func (r *reader) request() Request {
	isUntouched := r.offset == r.start // once begun, a range is resumed and never abandoned for a whole download
	return Request{
		Offset: r.offset, Length: r.end - r.offset,
		isWhole: r.offset == 0 && r.end == r.WholeSize, mayAskForWhole: r.IsStrict && isUntouched,
	}
}

// takeSlot acquires a slot from wanted, which may be nil. It first releases any slot held at another registry.
func (r *reader) takeSlot(wanted *slots) (err error) {
	if r.slots == wanted {
		return nil
	}
	if r.slots != nil {
		r.releaseSlot()
		r.slots = nil
	}
	if wanted != nil {
		r.releaseSlot, err = wanted.acquire(r.ctx)
		if err == nil {
			r.slots = wanted
		}
	}
	return err
}

func (r *reader) Close() error {
	if r.current != nil {
		r.current.close()
		r.current = nil
	}
	return r.takeSlot(nil)
}

// attempt is one request on one route.
type attempt struct {
	route Route
	ctx   context.Context
	abort context.CancelCauseFunc

	body  io.ReadCloser
	first []byte // the unconsumed bytes of the first read
	err   error

	watchdog *time.Timer
}

// open sends the request and waits for the first read of the body, because a host can also stall after its headers.
func (a *attempt) open(request Request) {
	a.body, a.err = a.route.Open(a.ctx, request)
	if a.err != nil {
		a.body = nil
		return
	}
	first := make([]byte, min(request.Length, 4<<10))
	n, err := a.body.Read(first)
	a.first = first[:n]
	a.fail(err)
}

func (a *attempt) hasFailed() bool { return a.err != nil && len(a.first) == 0 }

// read returns at least one byte or an error.
func (a *attempt) read(dest []byte, stall time.Duration) (n int, err error) {
	n = copy(dest, a.first)
	a.first = a.first[n:]
	for n == 0 && a.err == nil {
		// The watchdog runs only during the read, so that a slow consumer does not count as a stall.
		if a.watchdog == nil {
			a.watchdog = time.AfterFunc(stall, func() { a.abort(stallError(stall)) })
		}
		a.watchdog.Reset(stall)
		n, err = a.body.Read(dest)
		a.watchdog.Stop()
		a.fail(err)
	}
	return n, a.err
}

func (a *attempt) fail(err error) {
	switch cause := context.Cause(a.ctx); {
	case err == nil:
	case cause != nil:
		a.err = cause
	case errors.Is(err, io.EOF):
		a.err = fmt.Errorf("the response was cut short: %s", err.Error()) // not wrapped, so it cannot match io.EOF
	default:
		a.err = err
	}
}

func (a *attempt) close() {
	if a.body != nil {
		_ = a.body.Close()
	}
	a.abort(nil)
}
