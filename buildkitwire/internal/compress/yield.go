package compress

import (
	"context"
	"io"
	"time"

	"github.com/lazylayer/lazylayer/internal/util/cpus"
)

// yieldingWriter pauses while the daemon and its steps use all the CPU that they may, unless its pass has become urgent. A
// low-priority thread would not work instead: it could block the Go runtime, and steps run in their own cgroups.
type yieldingWriter struct {
	pass      *pass
	dest      io.Writer
	allowance *cpus.Allowance
	unchecked int
}

func (w *yieldingWriter) Write(p []byte) (int, error) {
	const checkEvery, pause = 512 << 10, 5 * time.Millisecond
	ctx := w.pass.ctx
	w.unchecked += len(p)
	if w.unchecked >= checkEvery {
		w.unchecked = 0
		for !w.pass.isUrgent() && ctx.Err() == nil && !w.allowance.HasSpare() {
			time.Sleep(pause)
		}
	}
	if ctx.Err() != nil {
		return 0, context.Cause(ctx)
	}
	return w.dest.Write(p)
}
