package ranges

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	firstBackoff = 100 * time.Millisecond
	maxBackoff   = 4 * time.Second
)

// backoff returns the length of the next pause, given the number of earlier pauses.
func backoff(earlier int) time.Duration {
	mean := min(firstBackoff<<min(earlier, 10), maxBackoff)
	return mean/2 + rand.N(mean)
}

// search looks for a route that gives a reader its next byte. It tries the routes in turn, in rounds with a
// growing backoff, until all have failed permanently or the patience has run out.
//
// The first request that a route leaves unanswered stays open alongside the later ones. The host may only be
// slow, and would then be just as slow to answer a new request.
type search struct {
	*reader
	deadline time.Time
	rounds   int
	untried  []Route // the routes that this round has yet to try
	tried    []*triedRoute

	answers chan *attempt
	stopped chan struct{}
	notice  notice
}

type triedRoute struct {
	Route
	err        error
	badAnswers int
	isRefused  bool
	notBefore  time.Time
	// unanswered is the request that stays open, if there is one.
	unanswered *attempt
}

func (s *search) of(route Route) *triedRoute {
	i := slices.IndexFunc(s.tried, func(t *triedRoute) bool { return t.ID == route.ID })
	if i < 0 {
		i, s.tried = len(s.tried), append(s.tried, &triedRoute{Route: route})
	}
	return s.tried[i]
}

// findAttempt tries routes until one answers, and returns that attempt.
func (s *search) findAttempt() (found *attempt, err error) {
	if s.answers == nil {
		s.answers, s.stopped, s.deadline = make(chan *attempt), make(chan struct{}), time.Now().Add(s.Patience)
	}
	for found == nil && err == nil {
		if len(s.untried) == 0 {
			found, err = s.beginRound()
			continue
		}
		route := s.untried[0]
		s.untried = s.untried[1:]
		found, err = s.try(route)
	}
	if found != nil {
		s.Client.noteSuccess(s.Digest, found.route)
		if found.route.Served != nil {
			found.route.Served()
		}
	}
	return found, err
}

// beginRound lists the routes to try in the next round. It first backs off, unless one of the routes is new.
func (s *search) beginRound() (*attempt, error) {
	var open []Route
	isNew, pause := false, time.Until(s.deadline)
	for _, route := range s.Routes(s.ctx, s.rounds > 0) {
		tried := s.of(route)
		if !tried.isRefused && !slices.ContainsFunc(open, func(other Route) bool { return other.ID == route.ID }) {
			open, isNew, pause = append(open, route), isNew || tried.err == nil, min(pause, time.Until(tried.notBefore))
		}
	}
	s.rounds++
	if len(open) == 0 && s.rounds > 1 {
		return nil, s.failure()
	}
	if !isNew && s.rounds > 1 {
		left := time.Until(s.deadline)
		isLast := left <= 0 || pause >= left
		if isLast && !slices.ContainsFunc(s.tried, func(t *triedRoute) bool { return t.unanswered != nil }) {
			return nil, s.failure()
		}
		pause = min(max(pause, backoff(s.rounds-2)), left) // the last round begins at the deadline
		if found, _, err := s.await(nil, pause); found != nil || err != nil {
			return found, err
		} else if isLast {
			return nil, s.failure()
		}
	}
	s.untried = slices.DeleteFunc(open, func(route Route) bool { return time.Now().Before(s.of(route).notBefore) })
	if len(s.untried) > 1 {
		slices.SortStableFunc(s.untried, func(a, b Route) int {
			return s.Client.lastFailure(s.Digest, a).Compare(s.Client.lastFailure(s.Digest, b))
		})
	}
	return nil, nil
}

// try makes one attempt on a route. It returns nil, nil if the search should continue.
func (s *search) try(route Route) (*attempt, error) {
	queued := time.Now()
	if err := s.takeSlot(route.slots); err != nil {
		return nil, err
	}
	s.deadline = s.deadline.Add(time.Since(queued))
	tried, request, limit := s.of(route), s.request(), s.Client.Stall
	if request.isWhole {
		limit = max(limit, s.Patience/2)
	}
	s.notice.set(s.ctx, s.Waiting, waitFor(route.Host, tried.err))

	a := &attempt{route: route}
	a.ctx, a.abort = context.WithCancelCause(s.ctx)
	go func(answers chan<- *attempt, stopped <-chan struct{}) {
		a.open(request)
		select {
		case answers <- a:
		case <-a.ctx.Done():
			a.close()
		case <-stopped:
			a.close()
		}
	}(s.answers, s.stopped)

	found, hasEnded, err := s.await(a, limit)
	if hasEnded {
		return found, err
	}
	if found == nil && err == nil {
		s.noteFailure(route, stallError(limit))
		if tried.unanswered == nil {
			tried.unanswered = a
			return nil, nil
		}
	}
	a.abort(nil)
	return found, err
}

// await waits up to limit for any attempt to answer with bytes, and returns that attempt. It returns early if
// the latest attempt fails.
func (s *search) await(latest *attempt, limit time.Duration) (found *attempt, latestHasEnded bool, err error) {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for {
		select {
		case a := <-s.answers:
			if tried := s.of(a.route); tried.unanswered == a {
				tried.unanswered = nil
			}
			if a.ctx.Err() != nil { // the attempt was aborted, or the read has ended
				a.close()
				continue
			}
			if !a.hasFailed() {
				return a, a == latest, nil
			}
			a.close()
			if s.noteFailure(a.route, a.err); errors.Is(s.of(a.route).err, ErrNoRanges) {
				return nil, a == latest, s.of(a.route).err
			}
			if a == latest {
				return nil, true, nil
			}
		case <-timer.C:
			return nil, false, nil
		case <-s.ctx.Done():
			return nil, false, context.Cause(s.ctx)
		}
	}
}

func (s *search) noteFailure(route Route, err error) {
	tried := s.of(route)
	if errors.As(err, new(badAnswer)) {
		tried.badAnswers++
	} else {
		tried.badAnswers = 0
	}
	if tried.badAnswers == maxBadAnswers && errors.As(err, new(badRange)) && s.request().mayAskForWhole {
		err = fmt.Errorf("%w: %w", ErrNoRanges, err)
	}
	if tried.isRefused = isFinal(err) || tried.badAnswers == maxBadAnswers; route.Name != "" {
		err = fmt.Errorf("%s: %w", route.Name, err)
	}
	tried.err = err
	if DelayOf(err) > 0 {
		tried.notBefore = time.Now().Add(DelayOf(err))
	}
	if errors.As(err, new(stallError)) {
		s.Client.noteStall(route.Host)
	}
	if !errors.Is(err, ErrNoRanges) { // the whole download that follows should use the same route
		s.Client.stateOf(s.Digest, route.ID).noteFailure()
	}
	if !tried.isRefused {
		s.notice.set(s.ctx, s.Waiting, waitFor(route.Host, err))
	}
}

// failure returns the search's error, with the errors of routes that may still answer first.
func (s *search) failure() error {
	var passing, refusals []error
	for _, tried := range s.tried {
		switch {
		case tried.isRefused:
			refusals = append(refusals, tried.err)
		case tried.err != nil:
			passing = append(passing, tried.err)
		}
	}
	if len(passing) > 0 {
		waited := max(s.Patience-time.Until(s.deadline), 0).Round(time.Second)
		passing[0] = fmt.Errorf("%w (giving up after %s)", passing[0], waited)
	} else if len(refusals) == 0 {
		refusals = []error{errNoRoute}
	}
	return &Failure{IsRefusal: len(passing) == 0, causes: append(passing, refusals...)}
}

// stop ends the requests that are still open.
func (s *search) stop() {
	s.notice.stop()
	if s.stopped == nil {
		return
	}
	close(s.stopped)
	for _, tried := range s.tried {
		if tried.unanswered != nil {
			tried.unanswered.abort(nil)
		}
	}
}
