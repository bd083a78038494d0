package client

import (
	"slices"
	"sync"
	"time"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// Failures tells watchers why reads failed, since the process that was reading only gets an errno.
type Failures struct {
	mu         sync.Mutex
	watches    map[*watch]struct{}
	latest     *layer.Error
	latestTime time.Time
}

type watch struct {
	dirs   []string
	notify func(*layer.Error)
}

// Watch calls notify for each failure of a layer that is mounted at one of dirs, until stop returns. notify must not
// block.
func (f *Failures) Watch(dirs []string, notify func(*layer.Error)) (stop func()) {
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
func (f *Failures) LatestSince(start time.Time) *layer.Error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.latestTime.Before(start) {
		return nil
	}
	return f.latest
}

func (f *Failures) report(dir string, cause *layer.Error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.latest, f.latestTime = cause, time.Now()
	for w := range f.watches {
		if slices.Contains(w.dirs, dir) {
			w.notify(cause)
		}
	}
}
