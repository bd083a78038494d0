package compress

import (
	"context"
	"fmt"
	"io"
	"os"
	"runtime"
	"sync/atomic"
	"time"
)

// yieldingWriter pauses while no core is idle, unless its work has become urgent. A low-priority thread would not
// work instead: it could block the Go runtime, and steps run in their own cgroups.
type yieldingWriter struct {
	ctx       context.Context
	dest      io.Writer
	isUrgent  *atomic.Bool
	unchecked int
}

func (w *yieldingWriter) Write(p []byte) (int, error) {
	const checkEvery, pause = 512 << 10, time.Millisecond
	w.unchecked += len(p)
	if w.unchecked >= checkEvery {
		w.unchecked = 0
		for !w.isUrgent.Load() && w.ctx.Err() == nil && runnableThreads() > runtime.NumCPU() {
			time.Sleep(pause)
		}
	}
	if w.ctx.Err() != nil {
		return 0, context.Cause(w.ctx)
	}
	return w.dest.Write(p)
}

// runnableThreads counts the runnable threads on the whole machine, including the caller. It returns zero if the
// kernel does not report the number.
func runnableThreads() (count int) {
	text, _ := os.ReadFile("/proc/loadavg")
	var average float64
	_, _ = fmt.Sscanf(string(text), "%f %f %f %d/", &average, &average, &average, &count)
	return count
}
