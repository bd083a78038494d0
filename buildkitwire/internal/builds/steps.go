package builds

import (
	"context"
	"maps"

	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
)

// Step is a RUN or a file operation that runs.
type Step struct {
	Digest digest.Digest
	// Sessions is updated by BuildKit: a build that later shares the step is added to it.
	Sessions session.Group
	// Builds shared the step when it started.
	Builds []*Build

	progress progress.Writer
}

// Step returns the step that writes to the progress of ctx.
func (t *Tracker) Step(ctx context.Context, vertex digest.Digest, sessions session.Group) Step {
	writer, _, _ := progress.NewFromContext(ctx) // a step's writer needs no closing, and outlives the step
	return Step{vertex, sessions, t.Of(session.AllSessionIDs(sessions)), writer}
}

// WithProgress returns a context whose messages appear under the step, even after the step has ended.
func (s Step) WithProgress(ctx context.Context) context.Context {
	return progress.WithProgress(ctx, s.progress)
}

// WritesTo notes the record that will hold the step's layer.
func (s Step) WritesTo(record string) {
	for _, b := range s.Builds {
		b.writing.Store(record, s)
	}
}

// EndStep returns the step that wrote to a record, with those of its builds that are still running.
func (t *Tracker) EndStep(record string) (ended Step, ok bool) {
	var running []*Build
	for _, b := range t.All() {
		if step, isWriter := b.writing.LoadAndDelete(record); isWriter {
			ended, running = step, append(running, b)
		}
	}
	ended.Builds = running
	return ended, len(running) > 0
}

// BuildKit tells a worker neither which builds it loads a step's result for, nor which images the step is based on.
// These keys carry both in cache key options, which BuildKit passes on from the step and its ancestors. See compat's
// TestAssumeACacheKeysOptionsReachTheStepsAboveIt.
type (
	usersKey      struct{}
	has32BitImage struct{}
)

// WithUsers returns a copy of a cache key's options with the job's sessions added, so that [Tracker.Loading] can find
// the builds.
func WithUsers(options solver.CacheOpts, job solver.JobContext) solver.CacheOpts {
	all := solver.CacheOpts{usersKey{}: job.Session()}
	maps.Copy(all, options)
	return all
}

// Mark32Bit marks the options of an image's cache key, for [Has32BitImage].
func Mark32Bit(options solver.CacheOpts) { options[has32BitImage{}] = true }

func stepOption[Value any](ctx context.Context, key any) (value Value) {
	if get := solver.CacheOptGetterOf(ctx); get != nil {
		value, _ = get(true, key)[key].(Value)
	}
	return value
}

// Loading returns the builds that a step's result is being loaded for: those that share
// the nearest image or COPY below it.
func (t *Tracker) Loading(ctx context.Context) []*Build {
	return t.Of(session.AllSessionIDs(stepOption[session.Group](ctx, usersKey{})))
}

// Has32BitImage reports whether a step is based on, copies from or mounts an image for a 32-bit platform.
func Has32BitImage(ctx context.Context) bool { return stepOption[bool](ctx, has32BitImage{}) }
