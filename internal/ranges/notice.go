package ranges

import (
	"context"
	"sync"
	"time"
)

// noticeAfter delays the report of a wait, so that a fault that the next attempt fixes stays out of a build's progress.
const noticeAfter = 2 * time.Second

// notice reports what a search is waiting for, once the wait has lasted for noticeAfter.
type notice struct {
	mu        sync.Mutex
	timer     *time.Timer
	wait      Wait
	over      func() // set while a wait is being reported
	isStopped bool
}

func (n *notice) set(ctx context.Context, report func(context.Context, Wait) func(), wait Wait) {
	if report == nil {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.over != nil && wait != n.wait {
		n.over()
		n.over = report(ctx, wait)
	}
	n.wait = wait
	if n.timer == nil {
		n.timer = time.AfterFunc(noticeAfter, func() {
			n.mu.Lock()
			defer n.mu.Unlock()
			if !n.isStopped {
				n.over = report(ctx, n.wait)
			}
		})
	}
}

func (n *notice) stop() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.isStopped = true
	if n.timer != nil {
		n.timer.Stop()
	}
	if n.over != nil {
		n.over()
	}
}
