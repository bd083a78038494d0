package idle_test

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/idle"
)

func TestTasksRunOnlyAfterTheLastBuildAndItsDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var started, running atomic.Int32
		runner := idle.Start(time.Minute, func(ctx context.Context) {
			started.Add(1)
			running.Add(1)
			defer running.Add(-1)
			<-ctx.Done()
			time.Sleep(time.Second)
		})
		_, endFirst := runner.Pause()
		_, endSecond := runner.Pause()
		endFirst()
		time.Sleep(time.Hour)
		endSecond()
		time.Sleep(59 * time.Second)
		require.Zero(t, started.Load())
		time.Sleep(2 * time.Second)
		require.EqualValues(t, 1, running.Load())

		// A prune that follows a quick build must still wait for the task that the build has interrupted.
		_, endBuild := runner.Pause()
		endBuild()
		stopped, endPrune := runner.Pause()
		<-stopped
		require.Zero(t, running.Load())
		endPrune()
		runner.Stop()
		time.Sleep(time.Hour)
		require.EqualValues(t, 1, started.Load())
	})
}
