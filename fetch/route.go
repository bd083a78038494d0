package fetch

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

// route is what one host's answers have shown about one blob.
type route struct {
	mu sync.Mutex
	// storage is where the blob last redirected to. It is signed, and so a secret.
	storage     string
	signed      time.Time
	wasReused   bool
	isSingleUse bool

	throttles     int
	lastThrottled time.Time
}

func (r *route) shortcut() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.storage
}

// note learns from a response. via is the shortcut that was taken, if any.
func (r *route) note(response *http.Response, via string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch final := response.Request; {
	case response.StatusCode == http.StatusTooManyRequests:
		if time.Since(r.lastThrottled) > throttleMemory {
			r.throttles = 0
		}
		r.throttles, r.lastThrottled = r.throttles+1, time.Now()
	case !hasBytes(response):
	case via != "":
		r.wasReused = true
	case final.Response != nil && final.Header.Get("Authorization") == "" && !r.isSingleUse:
		r.storage, r.signed = final.URL.String(), time.Now()
	}
}

// forget drops a shortcut that has failed. No rule says when a URL expires, so that is how it shows.
func (r *route) forget(failed string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.storage == failed {
		r.storage, r.isSingleUse = "", !r.wasReused && time.Since(r.signed) < shortestLifetime
	}
}

func (r *route) isThrottled() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.throttles >= throttleLimit && time.Since(r.lastThrottled) <= throttleMemory
}
