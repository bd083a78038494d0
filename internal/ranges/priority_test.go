package ranges

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

// ask requests a slot. It returns a function that gives the slot's release function, or nil until the slot is granted.
func ask(ctx context.Context, s *slots) func() func() {
	var release func()
	go func() { release, _ = s.acquire(ctx) }()
	synctest.Wait()
	return func() func() {
		synctest.Wait()
		return release
	}
}

func TestAnUrgentReadWaitsOnlyForUrgentOnes(t *testing.T) {
	for _, limit := range []int{1, 3} {
		synctest.Test(t, func(t *testing.T) {
			s := &slots{limit: limit}
			var streams []func()
			for range limit {
				streams = append(streams, ask(InBackground(t.Context()), s)())
			}
			priority := NewPriority()
			queued, prefetch := ask(InBackground(t.Context()), s), ask(WithPriority(t.Context(), priority), s)
			first, second := ask(t.Context(), s), ask(t.Context(), s)
			require.NotNil(t, first())
			require.Nil(t, second(), "there is only one more than the limit")
			first()()
			second()()
			require.Nil(t, prefetch())
			priority.Raise()
			prefetch()()
			require.Nil(t, queued())
			streams[0]()
			require.NotNil(t, queued())
		})
	}
}

func TestACancelledReadLeavesTheQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &slots{limit: 1}
		ctx, cancel := context.WithCancel(t.Context())
		first, _, third := ask(t.Context(), s), ask(ctx, s), ask(t.Context(), s)
		cancel()
		first()()
		require.NotNil(t, third())
	})
}
