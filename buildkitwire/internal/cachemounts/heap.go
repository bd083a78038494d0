package cachemounts

import (
	"runtime/debug"
	"sync"
)

var collecting struct {
	sync.Mutex
	callers, usualPercent int
}

// collectOften keeps the heap from growing to twice the size of a large mount's tree, until stop is called.
func collectOften() (stop func()) {
	collecting.Lock()
	defer collecting.Unlock()
	collecting.callers++
	if collecting.callers == 1 {
		collecting.usualPercent = debug.SetGCPercent(30)
	}
	return func() {
		collecting.Lock()
		defer collecting.Unlock()
		collecting.callers--
		if collecting.callers == 0 {
			debug.SetGCPercent(collecting.usualPercent)
		}
	}
}
