package lazyworker

import (
	"fmt"
	"time"

	"github.com/lazylayer/lazylayer/internal/layer"
)

func readFailed(cause error) error { return fmt.Errorf("reading a lazy layer failed: %w", cause) }

// ReadFailureSince returns why a read last failed, or nil if none has since start.
func (w *Worker) ReadFailureSince(start time.Time) *layer.Error {
	w.server.AwaitDeathReport()
	if cause := w.server.LatestSince(start); cause != nil {
		return layer.Classify("", readFailed(cause))
	}
	return nil
}

// Guard returns a check that fails if, since the call to Guard, the FUSE server has died while serving layers that may
// have been read.
func (w *Worker) Guard() (check func() error) {
	survived := w.server.Guard()
	return func() error {
		if err := survived(); err != nil {
			return readFailed(err)
		}
		return nil
	}
}
