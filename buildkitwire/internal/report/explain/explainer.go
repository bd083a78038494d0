// Package explain says why a step was not cached. An export stores a [steplist.List] in the cache. When a later build
// has to run a step, the package compares that step with the list, and writes the cause to the progress.
//
// Nothing here affects a hit or a result. The comparison runs beside the step, so it does not delay the step's start.
// A cause is named only if it is certain. Otherwise the line says that we cannot tell.
package explain

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/steplist"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Explainer follows the running builds. It is safe for concurrent use.
type Explainer struct {
	Builds *builds.Tracker

	running syncmap.Map[*builds.Build, *Build]
	sources syncmap.Map[digest.Digest, *sourceState] // by vertex, since builds can share one
}

// Build is what the explainer knows about one build.
type Build struct {
	tracked   *builds.Build
	explainer *Explainer
	// importsCache is set if the client has named a cache. Other builds expect no hits, and get no explanations.
	importsCache bool
	exportsCache bool

	mu           sync.Mutex
	instructions instructionIndex
	imports      []Import
	steps        map[digest.Digest]*step
	runs         map[digest.Digest]cause // has an entry for each step that has started to run
}

// Begin follows a build until end is called.
func (x *Explainer) Begin(tracked *builds.Build, caches *controlapi.CacheOptions) (_ *Build, end func()) {
	b := &Build{
		tracked: tracked, explainer: x, importsCache: len(caches.GetImports()) > 0, exportsCache: len(caches.GetExports()) > 0,
		instructions: instructionIndex{}, steps: map[digest.Digest]*step{}, runs: map[digest.Digest]cause{},
	}
	x.running.Store(tracked, b)
	return b, func() { x.running.Delete(tracked) }
}

func (x *Explainer) buildsOf(users []*builds.Build) (found []*Build) {
	for _, tracked := range users {
		if b, ok := x.running.Load(tracked); ok {
			found = append(found, b)
		}
	}
	return found
}

// stepRuns starts to explain why a step runs. The returned function waits until the line is in the progress.
func (x *Explainer) stepRuns(ctx context.Context, vertex digest.Digest) (wait func()) {
	var explained sync.WaitGroup
	var shown syncmap.Map[string, struct{}] // builds that share the step also share its progress
	for _, b := range x.buildsOf(x.Builds.Having(vertex)) {
		if !b.noteRun(vertex) {
			continue
		}
		s := b.stepOf(b.tracked.Vertex(vertex))
		if b.exportsCache && s.kind == steplist.File {
			explained.Go(func() { s.listFiles(ctx) })
		}
		if !b.importsCache {
			continue
		}
		explained.Go(func() {
			found := b.causeOf(ctx, s)
			b.mu.Lock()
			b.runs[vertex] = found
			b.mu.Unlock()
			if _, isShown := shown.LoadOrStore(found.text, struct{}{}); !isShown && found.text != "" {
				// Name the step, because BuildKit drops one of two equal lines that are written at the same time.
				line := "lazylayer: " + cmp.Or(s.origin.place().prefix, fmt.Sprintf("[%.12s] ", vertex.Encoded())) + "not cached: " + found.text
				bklog.G(ctx).Debug(line)
				_ = progress.OneOff(ctx, line)(nil)
			}
		})
	}
	return explained.Wait
}

// noteRun returns false if the step has started before.
func (b *Build) noteRun(vertex digest.Digest) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	_, hasRun := b.runs[vertex]
	if !hasRun {
		b.runs[vertex] = cause{}
	}
	return !hasRun
}

func (b *Build) runOf(v solver.Vertex) (_ cause, hasRun bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	found, hasRun := b.runs[v.Digest()]
	return found, hasRun
}

// UsesCache reports whether the client has named a cache to import or to export.
func (b *Build) UsesCache() bool { return b.importsCache || b.exportsCache }

// Outcome is what happened to one step.
type Outcome struct {
	// Name is the step's place and its instruction as written, so it holds no argument's value.
	// It is empty for a step that comes from no instruction.
	Name   string
	HasRun bool
	// Cause is the explanation that the progress has shown, if any.
	Cause string
}

// OutcomeOf returns false for a vertex that is neither a RUN nor a file operation, or that the frontend has added.
func (b *Build) OutcomeOf(vertex digest.Digest) (_ Outcome, ok bool) {
	v := b.tracked.Vertex(vertex)
	if v == nil || !isExecuted(kindOf(v)) || b.stepOf(v).isHelper {
		return Outcome{}, false
	}
	found, hasRun := b.runOf(v)
	return Outcome{Name: b.stepOf(v).name(), HasRun: hasRun, Cause: found.text}, true
}
