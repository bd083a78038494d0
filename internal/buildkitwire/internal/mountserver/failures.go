package mountserver

import (
	"sync"
	"time"
)

// Failures passes on why reads failed. The reader itself only gets an errno.
type Failures struct {
	Watchers[error]

	mu         sync.Mutex
	latest     error
	latestTime time.Time
}

// LatestSince returns the last failure of any layer, if it came after start.
func (f *Failures) LatestSince(start time.Time) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.latestTime.Before(start) {
		return nil
	}
	return f.latest
}

func (f *Failures) report(dir string, cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.latest, f.latestTime = cause, time.Now()
	f.tell(dir, cause)
}
