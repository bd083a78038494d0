package server

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// paceCollections lets the heap grow by only a tenth between collections, since
// nearly all that opening a chain allocates stays, and by a fixed amount, which
// spares a small heap from being collected over and over.
//
// A large untouched allocation would pace them alike, but the runtime clears all
// of one that overlaps a freed page, and it then costs its whole size.
func paceCollections() {
	const (
		fixedGrowth = 20 << 20
		// smallestHeap is what the runtime applies the percentage to at least.
		smallestHeap = 4 << 20
	)
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(10 + int(100*fixedGrowth/max(live[0].Value.Uint64(), smallestHeap)))
	// It holds a pointer, so that it has a block of its own and dies in the next collection.
	runtime.AddCleanup(new(*byte), func(struct{}) { paceCollections() }, struct{}{})
}
