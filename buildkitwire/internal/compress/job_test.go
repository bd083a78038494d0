package compress

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
)

// blockedWork stands for a compression, which ends with what the test sends, or when its job is cancelled.
type blockedWork struct {
	outcome           chan error
	started, released atomic.Int32
}

func (w *blockedWork) run(ctx context.Context, j *job) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := j.run(ctx, func() { w.released.Add(1) }, func() (ocispec.Descriptor, error) {
			w.started.Add(1)
			select {
			case err := <-w.outcome:
				return ocispec.Descriptor{Digest: "made"}, err
			case <-j.ctx.Done():
				return ocispec.Descriptor{}, j.ctx.Err()
			}
		})
		result <- err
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
	for cause, work := range map[string]func() (ocispec.Descriptor, error){
		"disk full": func() (ocispec.Descriptor, error) { return ocispec.Descriptor{}, errors.New("disk full") },
		"a bug":     func() (ocispec.Descriptor, error) { panic("a bug") },
	} {
		var table jobTable
		failed := table.join(oneLayer, format{})
		_, err := failed.run(t.Context(), func() {}, work)
		require.ErrorContains(t, err, cause)
		next := table.join(oneLayer, format{})
		require.NotSame(t, failed, next)
		table.leave(failed)
		require.NoError(t, next.ctx.Err())
		require.Same(t, next, table.join(oneLayer, format{}))
	}
}
