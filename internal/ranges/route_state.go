package ranges

import (
	"net/http"
	"sync"
	"time"
)

const (
	// A blob counts as throttled after throttleLimit 429 responses, each within throttleMemory of the previous one.
	throttleLimit  = 3
	throttleMemory = time.Minute
	// A URL counts as single-use if it is rejected at its first reuse, within shortestLifetime of the redirect.
	shortestLifetime = 5 * time.Second
)

// routeState holds what one route's responses have shown about one blob.
type routeState struct {
	mu     sync.Mutex
	failed time.Time
	// target is the URL that the blob last redirected to. It may be signed, so treat it as a secret.
	target      string
	redirected  time.Time
	wasReused   bool
	isSingleUse bool

	throttles     int
	lastThrottled time.Time
}

func (s *routeState) lastFailure() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failed
}

// noteFailure records a failure. It also drops the redirect target, because a new redirect may lead to another server.
func (s *routeState) noteFailure() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failed, s.target = time.Now(), ""
}

func (s *routeState) noteSuccess() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failed = time.Time{}
}

func (s *routeState) knownTarget() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.target
}

// noteResponse updates the state from a response. wasDirect means that the request went straight to the known target.
func (s *routeState) noteResponse(response *http.Response, wasDirect bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch final := response.Request; {
	case response.StatusCode == http.StatusTooManyRequests:
		if time.Since(s.lastThrottled) > throttleMemory {
			s.throttles = 0
		}
		s.throttles, s.lastThrottled = s.throttles+1, time.Now()
	case !hasBytes(response):
	case wasDirect:
		s.wasReused = true
	case final.Response != nil && !s.isSingleUse:
		s.target, s.redirected = final.URL.String(), time.Now()
	}
}

// noteRefusedTarget drops a redirect target that was rejected. There is no standard way to know when a URL
// expires, so a rejection is the only sign.
func (s *routeState) noteRefusedTarget(refused string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.target == refused {
		s.target, s.isSingleUse = "", !s.wasReused && time.Since(s.redirected) < shortestLifetime
	}
}

func (s *routeState) isThrottled() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.throttles >= throttleLimit && time.Since(s.lastThrottled) <= throttleMemory
}
