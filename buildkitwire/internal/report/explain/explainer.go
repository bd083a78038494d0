// Package explain says why a step was not cached. An export stores a [steplist.List] in the cache. When a later build
// has to run a step, the package compares that step with the list, and writes the cause to the progress.
//
// Nothing here affects a hit or a result. The comparison runs beside the build, and no step waits for it.
// A cause is named only if it is certain. Otherwise the line says that we cannot tell.
package explain

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"sync"

	"github.com/moby/buildkit/frontend"

	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/steplist"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Build is what is needed to explain one build's steps.
type Build struct {
	tracked *builds.Build
	// importsCache is set if the client has named a cache. Other builds expect no hits, and get no explanations.
	importsCache bool
	exportsCache bool

	mu           sync.Mutex
	instructions instructionIndex
	imports      []Import
	steps        map[digest.Digest]*step
	sources      map[digest.Digest]builds.Source // their files are held until End
	runs         map[digest.Digest]func() cause  // has an entry for each step that has started to run
}

// Begin is a [builds.Feature].
func Begin(tracked *builds.Build) (builds.State, error) {
	caches := tracked.Request.GetCache()
	return &Build{
		tracked: tracked, importsCache: len(caches.GetImports()) > 0, exportsCache: len(caches.GetExports()) > 0,
		instructions: instructionIndex{}, steps: map[digest.Digest]*step{},
		sources: map[digest.Digest]builds.Source{}, runs: map[digest.Digest]func() cause{},
	}, nil
}

// Of returns a running build's state.
func Of(tracked *builds.Build) *Build { return builds.StateOf[*Build](tracked) }

// End implements builds.State.
func (b *Build) End() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, source := range b.sources {
		if source.Files != nil {
			_ = source.Files.Release(context.Background()) // garbage collection removes what is left
		}
	}
	clear(b.sources)
}

// AddInstructions takes the Dockerfile from a frontend's result.
func (b *Build) AddInstructions(result *frontend.Result, options map[string]string, hasInputs bool) {
	found := instructionIndex{}
	_ = result.EachRef(func(ref solver.ResultProxy) error {
		if ref != nil {
			found.add(ref.Definition(), requestOf(options, hasInputs))
		}
		return nil
	})
	b.mu.Lock()
	defer b.mu.Unlock()
	maps.Copy(b.instructions, found)
}

// holdSources keeps the build's sources, because BuildKit may release them before a quick last step is explained.
func (b *Build) holdSources() {
	sources := b.tracked.Sources()
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, source := range sources {
		if b.sources[source.Vertex].Files != nil || b.tracked.Context().Err() != nil {
			continue
		}
		if source.Image != nil {
			source.Files = nil // no explanation reads an image
		} else if source.Files != nil {
			source.Files = source.Files.Clone()
		}
		b.sources[source.Vertex] = source
	}
}

// sourceOf returns the zero value for a step that is no source.
func (b *Build) sourceOf(v solver.Vertex) builds.Source {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.sources[v.Digest()]
}

// StepRuns starts to explain why a step runs, and returns at once.
func StepRuns(running builds.Step) {
	var shown syncmap.Map[string, struct{}] // builds that share the step also share its progress
	for _, b := range builds.StatesOf[*Build](running.Builds...) {
		v := b.tracked.Vertex(running.Digest)
		if v == nil {
			continue
		}
		explain := sync.OnceValue(func() (found cause) {
			if b.importsCache {
				b.tracked.Try(func() { found = b.causeOf(b.tracked.Context(), b.stepOf(v)) })
			}
			return found
		})
		if !b.noteRun(running.Digest, explain) || !b.UsesCache() {
			continue
		}
		b.holdSources()
		b.tracked.Go(func(ctx context.Context) {
			s := b.stepOf(v)
			if text := explain().text; text != "" {
				if _, isShown := shown.LoadOrStore(text, struct{}{}); !isShown {
					bklog.G(ctx).Debug(s.lineFor(text))
					builds.Show(running.WithProgress(ctx), s.lineFor(text))
				}
			}
			if b.exportsCache && s.kind == steplist.File {
				s.listFiles(ctx)
			}
		})
	}
}

// lineFor names the step, because BuildKit drops one of two equal lines that are written at the same time.
func (s *step) lineFor(cause string) string {
	return cmp.Or(s.origin.place().prefix, fmt.Sprintf("[%.12s] ", s.vertex.Digest().Encoded())) + "not cached: " + cause
}

// noteRun returns false if the step has started before.
func (b *Build) noteRun(vertex digest.Digest, explain func() cause) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.runs[vertex] != nil {
		return false
	}
	b.runs[vertex] = explain
	return true
}

// runOf waits for the cause of a step that has started to run.
func (b *Build) runOf(v solver.Vertex) (_ cause, hasRun bool) {
	b.mu.Lock()
	explain := b.runs[v.Digest()]
	b.mu.Unlock()
	if explain == nil {
		return cause{}, false
	}
	return explain(), true
}

// UsesCache reports whether the client has named a cache to import or to export.
func (b *Build) UsesCache() bool { return b.importsCache || b.exportsCache }

// Outcome is what happened to one step.
type Outcome struct {
	// Name is the step's place and its instruction as written, so it holds no argument's value.
	// It is empty for a step that comes from no instruction.
	Name   string
	HasRun bool
	// Cause says why the step ran, and Line is how the progress words that. Both may be empty.
	Cause, Line string
}

// OutcomeOf returns false for a vertex that is neither a RUN nor a file operation, or that the frontend has added.
func (b *Build) OutcomeOf(vertex digest.Digest) (_ Outcome, ok bool) {
	v := b.tracked.Vertex(vertex)
	if v == nil || !isExecuted(kindOf(v)) || b.stepOf(v).isHelper {
		return Outcome{}, false
	}
	found, hasRun := b.runOf(v)
	outcome := Outcome{Name: b.stepOf(v).name(), HasRun: hasRun, Cause: found.text}
	if found.text != "" {
		outcome.Line = "lazylayer: " + b.stepOf(v).lineFor(found.text)
	}
	return outcome, true
}
