// Package idle runs background work while the daemon has no build and no prune.
package idle

import (
	"context"
	"sync"
	"time"

	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Task is work for an idle daemon. Its context ends when the daemon gets busy.
type Task func(context.Context)

// Runner runs its tasks in order, once in each idle period.
type Runner struct {
	delay time.Duration
	tasks []Task

	mu      sync.Mutex
	busy    int
	cancel  context.CancelFunc
	stopped chan struct{} // closed once the latest period's tasks, and all earlier ones, have returned
}

// Start assumes that the daemon is idle. The tasks wait for delay, by when a daemon for a single build has exited.
func Start(delay time.Duration, tasks ...Task) *Runner {
	r := &Runner{delay: delay, tasks: tasks, stopped: make(chan struct{})}
	close(r.stopped)
	r.beginPeriod()
	return r
}

func (r *Runner) beginPeriod() {
	ctx, cancel := context.WithCancel(ranges.InBackground(context.Background()))
	earlier, stopped := r.stopped, make(chan struct{})
	r.cancel, r.stopped = cancel, stopped
	go func() {
		defer close(stopped)
		<-earlier
		select {
		case <-time.After(r.delay):
			for _, task := range r.tasks {
				task(ctx)
			}
		case <-ctx.Done():
		}
	}()
}

// Pause stops the tasks until resume is called. stopped is closed once they have released what they held.
func (r *Runner) Pause() (stopped <-chan struct{}, resume func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.busy++
	r.cancel()
	return r.stopped, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.busy--
		if r.busy == 0 {
			r.beginPeriod()
		}
	}
}

// Stop ends the tasks for good, and waits for them.
func (r *Runner) Stop() {
	stopped, _ := r.Pause()
	<-stopped
}
