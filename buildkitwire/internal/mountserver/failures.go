package mountserver

import (
	"slices"
	"sync"
	"time"
)

// Failures passes on why reads failed. The reader itself only gets an errno.
type Failures struct {
	mu         sync.Mutex
	watches    map[*watch]struct{}
	latest     error
	latestTime time.Time
}

type watch struct {
	dirs   []string
	notify func(error)
}

// Watch calls notify, which must not block, for each failure under one of the
// directories, until stop is called.
func (f *Failures) Watch(dirs []string, notify func(error)) (stop func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.watches == nil {
		f.watches = map[*watch]struct{}{}
	}
	w := &watch{dirs, notify}
	f.watches[w] = struct{}{}
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.watches, w)
	}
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
	for w := range f.watches {
		if slices.Contains(w.dirs, dir) {
			w.notify(cause)
		}
	}
}
