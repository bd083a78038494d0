package compress

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

// blockedWork stands for a compression, which ends with what the test sends, or when its job is cancelled.
type blockedWork struct {
	outcome           chan error
	started, released atomic.Int32
}

func (w *blockedWork) run(ctx context.Context, jobs ...*job) <-chan error {
	result := make(chan error, 1)
	go func() {
		result <- runJobs(ctx, jobs, func() { w.released.Add(1) }, func(p *pass) error {
			w.started.Add(1)
			select {
			case err := <-w.outcome:
				for _, j := range p.jobs {
					j.desc.Digest = "made"
				}
				return err
			case <-p.ctx.Done():
				return p.ctx.Err()
			}
		})
	}()
	synctest.Wait()
	return result
}

var oneLayer = jobKey{source: "layer"}

func TestAJobOutlivesTheBuildThatStartedIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table jobTable
		work := &blockedWork{outcome: make(chan error)}
		j := table.join(oneLayer, format{})
		require.Same(t, j, table.join(oneLayer, format{}))
		ctx, cancel := context.WithCancel(t.Context())
		first, second := work.run(ctx, j), work.run(t.Context(), j)
		cancel()
		require.ErrorIs(t, <-first, context.Canceled)
		table.leave(j)

		work.outcome <- nil
		require.NoError(t, <-second)
		made, isWhole := j.blob.Descriptor()
		require.True(t, isWhole)
		require.EqualValues(t, "made", made.Digest)
		require.Equal(t, []int32{1, 2}, []int32{work.started.Load(), work.released.Load()})
		table.leave(j)
		require.Empty(t, table.jobs)
	})
}

func TestOnePassServesTwoJobsAndOutlivesEither(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table jobTable
		work, gzip := &blockedWork{outcome: make(chan error)}, format{layout: gzipBlocks}
		image, cache := table.join(keyOf("layer", gzip), gzip), table.join(oneLayer, format{})
		work.run(t.Context(), image, cache)
		second := work.run(t.Context(), cache)
		table.leave(image) // this would block if it waited for the pass

		work.outcome <- nil
		require.NoError(t, <-second)
		require.EqualValues(t, 1, work.started.Load())
		table.leave(cache)
	})
}

func TestTheLastUserCancelsAJobAndItsUploads(t *testing.T) {
	for _, hasStarted := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			var table jobTable
			work, j := &blockedWork{}, table.join(oneLayer, format{})
			if hasStarted {
				work.run(t.Context(), j)
			}
			table.leave(j)
			require.Equal(t, work.started.Load(), work.released.Load())
			_, _, err := j.blob.AwaitWhole(t.Context())
			require.ErrorIs(t, err, context.Canceled)
			require.NotSame(t, j, table.join(oneLayer, format{}))
		})
	}
}

func TestAFailedJobIsReplacedAndDoesNotTakeItsSuccessorAlong(t *testing.T) {
	for cause, work := range map[string]func(*pass) error{
		"disk full": func(*pass) error { return errors.New("disk full") },
		"a bug":     func(*pass) error { panic("a bug") },
	} {
		var table jobTable
		failed := table.join(oneLayer, format{})
		require.ErrorContains(t, runJobs(t.Context(), []*job{failed}, func() {}, work), cause)
		next := table.join(oneLayer, format{})
		require.NotSame(t, failed, next)
		table.leave(failed)
		require.False(t, next.hasEnded())
		require.Same(t, next, table.join(oneLayer, format{}))
	}
}
