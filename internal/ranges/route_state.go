package ranges

import (
	"net/http"
	"sync"
	"time"
)

const (
	// A blob is throttled after this many 429s, each within throttleMemory of the last.
	throttleLimit  = 3
	throttleMemory = time.Minute
	// A URL that is refused sooner than this, and at its first reuse, was for one request only.
	shortestLifetime = 5 * time.Second
)

// routeState is what one route's answers have shown about one blob.
type routeState struct {
	mu     sync.Mutex
	failed time.Time
	// target is where the blob last redirected to. It may be signed, and so is a secret.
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

// noteFailure also drops the redirect's target, since a new one may lead elsewhere.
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

// noteResponse learns from a response. wasDirect says that the request went straight to the known target.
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

// noteRefusedTarget drops a target. No rule says when a URL expires, so a refusal is how it shows.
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
