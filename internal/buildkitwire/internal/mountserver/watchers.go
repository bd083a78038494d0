package mountserver

import (
	"slices"
	"sync"
)

// Watchers passes news of a mounted layer to those who use it.
type Watchers[News any] struct {
	mu      sync.Mutex
	watches map[*watch[News]]struct{}
}

type watch[News any] struct {
	dirs   []string
	notify func(News)
}

// Watch calls notify, which must not block, with the news of any of the
// directories, until stop returns.
func (all *Watchers[News]) Watch(dirs []string, notify func(News)) (stop func()) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.watches == nil {
		all.watches = map[*watch[News]]struct{}{}
	}
	w := &watch[News]{dirs, notify}
	all.watches[w] = struct{}{}
	return func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		delete(all.watches, w)
	}
}

func (all *Watchers[News]) tell(dir string, news News) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for w := range all.watches {
		if slices.Contains(w.dirs, dir) {
			w.notify(news)
		}
	}
}
