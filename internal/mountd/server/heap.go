package server

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// paceCollections tunes the garbage collector so that the heap grows by a tenth plus a fixed amount between
// collections. A tenth is enough, because nearly all memory allocated while opening a chain stays in use. The fixed
// amount keeps a small heap from being collected over and over.
//
// A large untouched allocation would have the same effect on the collector. But the runtime zeroes the whole
// allocation if it overlaps a freed page, and it then uses its full size in memory.
func paceCollections() {
	const (
		fixedGrowth = 20 << 20
		// smallestHeap is the minimum heap size to which the runtime applies the percentage.
		smallestHeap = 4 << 20
	)
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(10 + int(100*fixedGrowth/max(live[0].Value.Uint64(), smallestHeap)))
	// Run again after the next collection. The object holds a pointer, so the allocator gives it its own block, which
	// that collection frees.
	runtime.AddCleanup(new(*byte), func(struct{}) { paceCollections() }, struct{}{})
}
