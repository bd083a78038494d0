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

// yieldingWriter goes on only while a core is idle, until its work is urgent. A thread of low
// priority would not do: it could hold up the Go runtime, and steps are in cgroups of their own.
type yieldingWriter struct {
	ctx       context.Context
	dest      io.Writer
	isUrgent  *atomic.Bool
	unchecked int
}

func (w *yieldingWriter) Write(p []byte) (int, error) {
	const checkEvery, pause = 512 << 10, time.Millisecond
	if w.unchecked += len(p); w.unchecked >= checkEvery {
		for w.unchecked = 0; !w.isUrgent.Load() && w.ctx.Err() == nil && runnableThreads() > runtime.NumCPU(); {
			time.Sleep(pause)
		}
	}
	if w.ctx.Err() != nil {
		return 0, context.Cause(w.ctx)
	}
	return w.dest.Write(p)
}

// runnableThreads counts the whole machine's, with the caller. It is zero if the kernel does not say.
func runnableThreads() (count int) {
	text, _ := os.ReadFile("/proc/loadavg")
	var average float64
	_, _ = fmt.Sscanf(string(text), "%f %f %f %d/", &average, &average, &average, &count)
	return count
}
