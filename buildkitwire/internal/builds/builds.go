// Package builds remembers, for each running build, the images and caches that it uses and the layers that came from
// them. BuildKit tells its exporters none of this.
//
// This information is only what those images and caches claim, so each build relies only on its own. The exception is a
// layer that an earlier build imported, for which a build uses what that import said.
package builds

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Tracker knows the running builds. It is safe for concurrent use.
type Tracker struct {
	// Pulled, if set, is called for each image before any step gets the image.
	Pulled func(context.Context, cache.ImmutableRef, session.Group) error

	mu      sync.Mutex
	running []*Build
	images  []*image
}

// Build is one Solve call.
type Build struct {
	Start     time.Time
	ctx       context.Context
	tracker   *Tracker
	locations *locations.Table
	blobs     *blobs.Reader
	session   string
	probes    syncmap.Map[digest.Digest, func() error]
	// Converted maps each zstd:chunked blob that this build's exports made to the blob of the record that it was made
	// for.
	Converted syncmap.Map[digest.Digest, digest.Digest]
	// Found holds the blobs of imported caches that a probe has shown to exist.
	Found syncmap.Map[digest.Digest, struct{}]
	// ForImages holds the zstd:chunked blobs of this build's images, by diff ID.
	ForImages syncmap.Map[digest.Digest, ocispec.Descriptor]
	// KeepsZstdOriginals is set if a later build must ship this build's plain zstd blobs, and not the cache's own.
	KeepsZstdOriginals atomic.Bool
	// WritesFiles is set if an output contains the result's files rather than its layers.
	WritesFiles atomic.Bool
	// StepCosts records how much each step downloaded and how long it waited while it ran.
	StepCosts syncmap.Map[digest.Digest, layer.Cost]
	// SentBytes counts what the build's exports have sent over HTTP.
	SentBytes   atomic.Int64
	missedSteps syncmap.Map[digest.Digest, error]
	graph       graph

	mu       sync.Mutex
	layers   []blobs.Copy // in the order in which they were met
	images   map[*image][]blobs.Copy
	caches   []Cache
	misses   []string
	warnings []string
}

type buildKey struct{}

// Begin starts tracking a build, and stores it in the context of its Solve call. BuildKit passes that context to the
// build's exports, but not to its steps. See compat's TestAssumeExportsGetTheSolvesContext.
func (t *Tracker) Begin(ctx context.Context, session string, table *locations.Table, reader *blobs.Reader) (_ context.Context, b *Build, end func()) {
	b = &Build{Start: time.Now(), ctx: ctx, tracker: t, locations: table, blobs: reader, session: session, images: map[*image][]blobs.Copy{}, graph: graph{uses: map[digest.Digest][]use{}, vertices: map[digest.Digest]solver.Vertex{}}}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.running = append(t.running, b)
	return context.WithValue(ctx, buildKey{}, b), b, func() {
		t.mu.Lock()
		t.running = slices.DeleteFunc(t.running, func(other *Build) bool { return other == b })
		t.mu.Unlock()
		reader.Release(context.WithoutCancel(ctx))
	}
}

// Exporting returns the build that is exporting with ctx, or nil.
func Exporting(ctx context.Context) *Build {
	b, _ := ctx.Value(buildKey{}).(*Build)
	return b
}

// Of returns the running builds of the given sessions.
func (t *Tracker) Of(sessions []string) []*Build {
	return slices.DeleteFunc(t.all(), func(b *Build) bool { return !slices.Contains(sessions, b.session) })
}

func (t *Tracker) all() []*Build {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.running)
}

// Context returns a context that ends with the build.
func (b *Build) Context() context.Context { return b.ctx }

// Session returns the session ID of the build's client.
func (b *Build) Session() string { return b.session }

// Use records layers that the build may need.
func (b *Build) Use(layers ...blobs.Copy) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, used := range layers {
		if !slices.ContainsFunc(b.layers, func(known blobs.Copy) bool { return known.Digest == used.Digest }) {
			b.layers = append(b.layers, used)
		}
	}
}

// Layers returns the layers that were passed to Use.
func (b *Build) Layers() []blobs.Copy {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.layers)
}

// Find returns the layer with the given blob, if it was passed to Use.
func (b *Build) Find(blob digest.Digest) (blobs.Copy, bool) {
	for _, used := range b.Layers() {
		if used.Digest == blob {
			return used, true
		}
	}
	return blobs.Copy{}, false
}

// Uses reports whether a layer with the given blob was passed to Use.
func (b *Build) Uses(blob digest.Digest) bool {
	_, ok := b.Find(blob)
	return ok
}

// MissPrefix begins each message about a cache hit that could not be used.
const MissPrefix = "the cache cannot be used for this step: "

// Missed notes why a step's cache hit could not be used.
func (b *Build) Missed(step digest.Digest, cause error) {
	b.missedSteps.Store(step, cause)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.misses = append(b.misses, MissPrefix+cause.Error())
}

// MissOf returns why a step's hit could not be used, or nil.
func (b *Build) MissOf(step digest.Digest) error {
	cause, _ := b.missedSteps.Load(step)
	return cause
}

// Misses returns a line for each call of Missed.
func (b *Build) Misses() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.misses)
}

// Warn notes a line for the build's summary.
func (b *Build) Warn(line string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.warnings = append(b.warnings, line)
}

// Warnings returns the lines that were passed to Warn.
func (b *Build) Warnings() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.warnings)
}

// Check calls probe once for each blob, and remembers its answer.
func (b *Build) Check(blob digest.Digest, probe func() error) error {
	once, _ := b.probes.LoadOrStore(blob, sync.OnceValue(probe))
	return once()
}
