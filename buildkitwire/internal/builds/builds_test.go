package builds_test

import (
	"context"
	"errors"
	"testing"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/session"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
)

type endFunc func()

func (f endFunc) End() { f() }

func whenEnded(end func()) builds.Feature {
	return func(*builds.Build) (builds.State, error) { return endFunc(end), nil }
}

func begin(t *testing.T, tracker *builds.Tracker, session string, features ...builds.Feature) (*builds.Build, error) {
	table := locations.NewTable(tracker)
	reader := blobs.NewReader(blobs.Options{Locations: table}, nil, nil)
	return tracker.Begin(t.Context(), &controlapi.SolveRequest{Session: session}, table, reader, features...)
}

func TestABuildEndsItsGoroutinesAndThenItsFeatures(t *testing.T) {
	var tracker builds.Tracker
	var events []string
	note := func(event string) func() { return func() { events = append(events, event) } }
	b, err := begin(t, &tracker, "s", whenEnded(note("first")), whenEnded(note("second")))
	require.NoError(t, err)
	b.Go(func(ctx context.Context) {
		<-ctx.Done()
		note("goroutine")()
	})
	b.GoWith(t.Context(), func(ctx context.Context) { <-ctx.Done() }) // a step that another build goes on with
	require.Equal(t, []*builds.Build{b}, tracker.Of([]string{"s"}))
	b.End()
	require.Equal(t, []string{"goroutine", "second", "first"}, events)
	require.Empty(t, tracker.All())

	late := make(chan error)
	b.Go(func(ctx context.Context) { late <- ctx.Err() })
	require.ErrorIs(t, <-late, context.Canceled)
}

func TestNobodySeesABuildThatAFeatureRefuses(t *testing.T) {
	var tracker builds.Tracker
	hasEnded, refusal := false, errors.New("bad attribute")
	_, err := begin(t, &tracker, "s", whenEnded(func() { hasEnded = true }), func(*builds.Build) (builds.State, error) {
		require.Empty(t, tracker.All())
		return nil, refusal
	})
	require.ErrorIs(t, err, refusal)
	require.True(t, hasEnded)
	require.Empty(t, tracker.All())
}

func TestAPanicInOptionalWorkIsAWarning(t *testing.T) {
	b, err := begin(t, &builds.Tracker{}, "s")
	require.NoError(t, err)
	b.Try(func() { panic("at once") })
	b.Go(func(context.Context) { panic("beside \x1b[31m") })
	b.End()
	require.Len(t, b.Warnings(), 2)
	require.Contains(t, b.Warnings()[0], "at once")
	require.Contains(t, b.Warnings()[1], `beside \x1b[31m`)
}

func TestASharedStepEndsOnceInTheBuildsThatStillRun(t *testing.T) {
	var tracker builds.Tracker
	var all []*builds.Build
	for _, session := range []string{"ends", "stays", "other"} {
		b, err := begin(t, &tracker, session)
		require.NoError(t, err)
		all = append(all, b)
	}
	tracker.Step(t.Context(), "vertex", session.NewGroup("ends", "stays")).WritesTo("record")
	all[0].End()
	step, ok := tracker.EndStep("record")
	require.True(t, ok)
	require.EqualValues(t, "vertex", step.Digest)
	require.Equal(t, all[1:2], step.Builds)
	_, ok = tracker.EndStep("record")
	require.False(t, ok)
}
