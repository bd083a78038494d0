// Package builds knows the running builds. A [Build] owns each feature's state and goroutines for one Solve call, and
// remembers the images, caches and layers that it uses. BuildKit tells its exporters none of this.
//
// This information is only what those images and caches claim, so each build relies only on its own. The exception is a
// layer that an earlier build imported, for which a build uses what that import said.
package builds

import (
	"context"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Tracker knows the running builds. It is safe for concurrent use.
type Tracker struct {
	mu      sync.Mutex
	running []*Build
	sources []*Source
}

// Build is one Solve call.
type Build struct {
	Start   time.Time
	Request *controlapi.SolveRequest
	Job     sharedcache.Job
	// Converted maps each zstd:chunked blob that this build's exports made to the blob of the record that it was made
	// for.
	Converted syncmap.Map[digest.Digest, digest.Digest]
	// Found holds the blobs of imported caches that a probe has shown to exist.
	Found syncmap.Map[digest.Digest, struct{}]
	// ForImages holds the zstd:chunked blobs of this build's images, by diff ID.
	ForImages syncmap.Map[digest.Digest, ocispec.Descriptor]
	// NewOriginals holds, by diff ID, the blobs that images have made and that a cache cannot find through their records.
	NewOriginals syncmap.Map[digest.Digest, ocispec.Descriptor]
	// IsPushed has an entry for each blob of the build's images, which says whether any of those images is pushed.
	IsPushed syncmap.Map[digest.Digest, bool]
	// Starts holds, by diff ID, the digests of the starts of the tars that the build has compressed.
	Starts syncmap.Map[digest.Digest, digest.Digest]
	// IsReproducible is set once the build is known to ask for reproducible images, whose bytes must be stock's.
	IsReproducible atomic.Bool
	// HasOtherImages is set if an image has another compression than gzip.
	HasOtherImages atomic.Bool
	// IsShipping is set once the steps are over, and an image is being written.
	IsShipping atomic.Bool
	// KeepsZstdOriginals is set if a later build must ship this build's plain zstd blobs, and not the cache's own.
	KeepsZstdOriginals atomic.Bool
	// WritesFiles is set if an output contains the result's files rather than its layers.
	WritesFiles atomic.Bool
	// StepCosts records how much each step downloaded and how long it waited while it ran.
	StepCosts syncmap.Map[digest.Digest, layer.Cost]
	// SentBytes counts what the build's exports have sent over HTTP.
	SentBytes atomic.Int64

	ctx         context.Context
	cancel      context.CancelFunc
	tracker     *Tracker
	locations   *locations.Table
	blobs       *blobs.Reader
	states      []State
	goroutines  sync.WaitGroup
	graph       graph
	probes      syncmap.Map[digest.Digest, func() error]
	missedSteps syncmap.Map[digest.Digest, error]
	writing     syncmap.Map[string, Step] // by the ID of the record that the step writes to

	mu        sync.Mutex
	layers    []blobs.Copy // in the order in which they were met
	images    map[*compat.Image][]blobs.Copy
	caches    []Cache
	pushes    []Push
	misses    []string
	warnings  []string
	epilogues []Epilogue
}

// State is what one feature keeps for one build.
type State interface {
	// End frees the state. By then the build is no longer listed as running, and its goroutines have returned.
	End()
}

// Feature creates its state for a new build. An error refuses the build.
type Feature func(*Build) (State, error)

type buildKey struct{}

// Begin creates a build with each feature's state, and only then lists it as running. The Solve call must use the
// build's context, and call [Build.End] afterwards.
func (t *Tracker) Begin(ctx context.Context, request *controlapi.SolveRequest, table *locations.Table, reader *blobs.Reader,
	features ...Feature,
) (*Build, error) {
	b := &Build{
		Start: time.Now(), Request: request, Job: jobOf(request), tracker: t, locations: table, blobs: reader,
		images: map[*compat.Image][]blobs.Copy{}, graph: newGraph(),
	}
	b.ctx, b.cancel = context.WithCancel(context.WithValue(ctx, buildKey{}, b))
	for _, begin := range features {
		state, err := begin(b)
		if err != nil {
			b.End()
			return nil, err
		}
		b.states = append(b.states, state)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.running = append(t.running, b)
	return b, nil
}

// End cancels the build's goroutines, waits for them, and frees each feature's state.
func (b *Build) End() {
	b.mu.Lock()
	b.cancel()
	b.mu.Unlock()
	b.goroutines.Wait()
	t := b.tracker
	t.mu.Lock()
	t.running = slices.DeleteFunc(t.running, func(other *Build) bool { return other == b })
	t.mu.Unlock()
	for _, state := range slices.Backward(b.states) {
		state.End()
	}
	b.blobs.Release(context.WithoutCancel(b.ctx))
}

// Go runs optional work beside the build. work must return soon after its context ends. A panic becomes a warning.
func (b *Build) Go(work func(context.Context)) {
	run := func() { b.Try(func() { work(b.ctx) }) }
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() == nil {
		b.goroutines.Go(run)
	} else {
		go run() // End may have stopped waiting, but the caller may still wait for the work
	}
}

// GoWith is Go for work that belongs to a step, which other builds may share. The work's context has ctx's values, and
// ends with ctx or with the build.
func (b *Build) GoWith(ctx context.Context, work func(context.Context)) {
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(b.ctx, cancel)
	b.Go(func(context.Context) { work(ctx) })
}

// Try runs optional work at once. A panic becomes a warning.
func (b *Build) Try(work func()) {
	err := CatchPanic(func() error {
		work()
		return nil
	})
	if err != nil {
		b.Warn("optional work has stopped: " + err.Error())
	}
}

// CatchPanic returns work's error. If work panics, it logs the stack and returns an error too.
func CatchPanic(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			bklog.L.Errorf("panic: %v\n%s", cause, debug.Stack())
			err = fmt.Errorf("internal error; the daemon's log has details: %.200q", fmt.Sprint(cause))
		}
	}()
	return work()
}

// StatesOf returns one feature's state in each of the given builds.
func StatesOf[S State](users ...*Build) (found []S) {
	for _, b := range users {
		for _, state := range b.states {
			if own, ok := state.(S); ok {
				found = append(found, own)
			}
		}
	}
	return found
}

// StateOf returns one feature's state in a build, which must have begun with that feature.
func StateOf[S State](b *Build) S { return StatesOf[S](b)[0] }

// Exporting returns the build whose Solve call ctx comes from, or nil. BuildKit passes that context to the build's
// exports, but not to its steps. See compat's TestAssumeExportsGetTheSolvesContext.
func Exporting(ctx context.Context) *Build {
	b, _ := ctx.Value(buildKey{}).(*Build)
	return b
}

// All returns the running builds.
func (t *Tracker) All() []*Build {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.running)
}

// Of returns the running builds of the given sessions.
func (t *Tracker) Of(sessions []string) []*Build {
	return slices.DeleteFunc(t.All(), func(b *Build) bool { return !slices.Contains(sessions, b.Session()) })
}

// SessionsOf returns the sessions of the given builds.
func SessionsOf(users []*Build) session.Group {
	var ids []string
	for _, b := range users {
		ids = append(ids, b.Session())
	}
	return session.NewGroup(ids...)
}

// Context returns a context that ends with the build.
func (b *Build) Context() context.Context { return b.ctx }

// Session returns the session ID of the build's client.
func (b *Build) Session() string { return b.Request.GetSession() }
