package sequences

// This file compares two setups for a team's jobs: fresh lazylayerd builders that share one cache name, and one stock
// builder that keeps its disk.

import (
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// compareWithWarm requires the same failures and files as the warm builder's, and no step that was a hit there.
func compareWithWarm(warm, ours recording) (v verdict) {
	v.compared = map[aspect]int{}
	for i := range min(len(warm.outcomes), len(ours.outcomes)) {
		want, got := warm.outcomes[i], ours.outcomes[i]
		if v.last, v.stockErr = i, want.err; want.err != nil {
			return v
		}
		v.note(failure, 0, want.failures(), got.failures())
		if got.err == nil && len(want.builds) > 0 {
			v.note(outputFiles, 0, want.builds[0].files, got.builds[0].files)
			v.note(stepsRun, 0, nil, without(got.ran(), want.ran()))
		}
		if len(v.differences) > 0 {
			return v
		}
	}
	return v
}

func (o outcome) failures() (lines []string) {
	if o.err != nil {
		lines = append(lines, o.err.Error())
	}
	if slices.ContainsFunc(o.builds, func(b result) bool { return b.failedAsPlanned }) {
		lines = append(lines, "a step failed as planned")
	}
	return lines
}

func TestSequencesOfATeam(t *testing.T) {
	t.Parallel()
	inRegistry := &world{registry: startRegistry(t)}
	inRegistry.bases = pushBases(t, inRegistry.registry)
	inGitHub := &world{registry: inRegistry.registry, bases: inRegistry.bases, azurite: startAzurite(t)}

	var failed, started atomic.Int64
	var running errgroup.Group
	running.SetLimit(runtime.GOMAXPROCS(0))
	count := (*sequenceCount + 7) / 8
	for i := range count {
		s, w := newTeamSequence(*firstSeed+i), inRegistry
		if *onGitHub || s.seed%3 == 2 {
			w = inGitHub
		}
		running.Go(func() error {
			t.Run(fmt.Sprint("seed ", s.seed), func(t *testing.T) {
				warm, err := inRegistry.play(t.Context(), harness.Buildkitd, onWarmBuilder(s.actions))
				require.NoError(t, err)
				ours, err := w.play(t.Context(), harness.Lazylayerd, s.actions)
				require.NoError(t, err)
				allowLinksAsCopies(warm, ours)
				v := compareWithWarm(warm, ours)
				require.NoError(t, v.stockErr, s.describe(v.last))
				if len(v.differences) > 0 {
					t.Error(v.report(s, warm, ours))
				}
				failed.Add(int64(v.compared[failure]))
				started.Add(ours.mountStarts())
			})
			return nil
		})
	}
	require.NoError(t, running.Wait())
	t.Logf("%d sequences: %d builds failed as planned, and %d started a mount from the cache.", count, failed.Load(), started.Load())
	if count >= 2 && !t.Failed() {
		assert.GreaterOrEqual(t, failed.Load(), int64(count/2), "too few builds failed")
		assert.GreaterOrEqual(t, started.Load(), int64(count), "too few mounts came from the cache")
	}
}
