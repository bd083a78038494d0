package server

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestHeapMayGrowByATenthAndAFixedAmount(t *testing.T) {
	paceCollections()
	for _, size := range []int{0, 100 << 20, 10 << 20} {
		kept := make([]byte, size)
		require.Eventually(t, func() bool {
			runtime.GC()
			heap := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/heap/goal:bytes"}}
			metrics.Read(heap)
			live, goal := heap[0].Value.Uint64(), heap[1].Value.Uint64()
			return live+live/10+15<<20 < goal && goal < live+live/10+25<<20
		}, 10*time.Second, time.Millisecond, "with %d bytes kept", size)
		runtime.KeepAlive(kept)
	}
}
