package builds

// graph records how a build's steps use each other. BuildKit resolves a result's last step first, and all other steps
// are reachable from it.

import (
	"context"
	"slices"
	"sync"

	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/compat"
)

type graph struct {
	mu sync.Mutex
	// uses has an entry for each known step. A last step's entry is empty.
	uses     map[digest.Digest][]use
	vertices map[digest.Digest]solver.Vertex

	ignoresCaches, hadFrontend bool
	runningFrontends           int
}

// use records that one step takes another step's result as an input.
type use struct {
	compat.Input
	by       digest.Digest
	isFileOp bool
}

func newGraph() graph {
	return graph{uses: map[digest.Digest][]use{}, vertices: map[digest.Digest]solver.Vertex{}}
}

// AddVertex adds a step that BuildKit resolves, and all steps below it, to the builds that share it.
//
// A new step that nothing uses is taken for a build's result, whose layers are sent to its image at once. So where that is in
// doubt, the step gets a use that is not a layer's. Doubt costs only time.
func AddVertex(v solver.Vertex, users []*Build) {
	// BuildKit resolves a shared step only once, so a build may not hear of its own last step.
	isInner := slices.ContainsFunc(users, func(b *Build) bool {
		b.graph.mu.Lock()
		defer b.graph.mu.Unlock()
		return len(b.graph.uses[v.Digest()]) > 0
	})
	for _, b := range users {
		sharesSession := slices.ContainsFunc(users, func(other *Build) bool { return other != b && other.Session() == b.Session() })
		g := &b.graph
		g.mu.Lock()
		_, isKnown := g.uses[v.Digest()]
		g.add(v)
		// A frontend or a client can also build things only to read them, such as a context from an archive.
		hasResult := g.runningFrontends == 0 && (g.hadFrontend || b.Request.GetDefinition() != nil)
		if !isKnown && (isInner || sharesSession || !hasResult) {
			g.uses[v.Digest()] = []use{{Input: compat.Input{Step: v.Digest(), IsMounted: true}}}
		}
		g.mu.Unlock()
	}
}

// FrontendBegins notes that a frontend runs, until ends is called.
func (b *Build) FrontendBegins() (ends func()) {
	add := func(count int) {
		b.graph.mu.Lock()
		defer b.graph.mu.Unlock()
		b.graph.runningFrontends, b.graph.hadFrontend = b.graph.runningFrontends+count, true
	}
	add(1)
	return func() { add(-1) }
}

// IgnoresCaches reports whether any step was told not to use caches. The user then may not trust the imported ones.
func (b *Build) IgnoresCaches() bool {
	b.graph.mu.Lock()
	defer b.graph.mu.Unlock()
	return b.graph.ignoresCaches
}

func (g *graph) add(v solver.Vertex) {
	if _, isKnown := g.uses[v.Digest()]; isKnown {
		return
	}
	g.uses[v.Digest()], g.vertices[v.Digest()] = nil, v
	g.ignoresCaches = g.ignoresCaches || v.Options().IgnoreCache
	for i, input := range compat.InputsOf(v) {
		g.add(v.Inputs()[i].Vertex)
		g.uses[input.Step] = append(g.uses[input.Step], use{input, v.Digest(), compat.CanWrapOp(v)})
	}
}

// Vertex returns nil for a step that the build does not have.
func (b *Build) Vertex(step digest.Digest) solver.Vertex {
	b.graph.mu.Lock()
	defer b.graph.mu.Unlock()
	return b.graph.vertices[step]
}

// leadsTo walks from a step to the steps that use it, following only the uses that passes accepts. It reports whether
// it reaches a use that found accepts or, if atEnd is set, a last step.
func (g *graph) leadsTo(step digest.Digest, passes, found func(use) bool, atEnd bool) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	seen := map[digest.Digest]bool{}
	for next := []digest.Digest{step}; len(next) > 0; next = next[1:] {
		uses, isKnown := g.uses[next[0]]
		if isKnown && len(uses) == 0 && atEnd || slices.ContainsFunc(uses, found) {
			return true
		}
		for _, u := range uses {
			if passes(u) && !seen[u.by] {
				seen[u.by], next = true, append(next, u.by)
			}
		}
	}
	return false
}

// IsInResult reports whether a step's layer is part of the build's result, and not only of another stage.
func (b *Build) IsInResult(step digest.Digest) bool {
	return b.graph.leadsTo(step, func(u use) bool { return u.IsBase }, func(use) bool { return false }, true)
}

// NeededSteps returns the steps that the build's result depends on, and not those that a frontend builds for itself.
func (b *Build) NeededSteps() []solver.Vertex {
	b.graph.mu.Lock()
	var last []solver.Vertex
	for step, uses := range b.graph.uses {
		if len(uses) == 0 {
			last = append(last, b.graph.vertices[step])
		}
	}
	b.graph.mu.Unlock()
	return AtAndBelow(last...)
}

// AtAndBelow returns some steps and all that they depend on, each before its inputs.
func AtAndBelow(tops ...solver.Vertex) (all []solver.Vertex) {
	seen := map[digest.Digest]bool{}
	var add func(solver.Vertex)
	add = func(v solver.Vertex) {
		if !seen[v.Digest()] {
			seen[v.Digest()] = true
			for _, input := range v.Inputs() {
				add(input.Vertex)
			}
			all = append(all, v)
		}
	}
	for _, top := range tops {
		add(top)
	}
	slices.Reverse(all)
	return all
}

// IsBelow reports whether the step above depends on a step.
func (b *Build) IsBelow(step, above digest.Digest) bool {
	return step != above && b.graph.leadsTo(step, func(use) bool { return true }, func(u use) bool { return u.by == above }, false)
}

// WillMount reports whether one of the builds is about to read the files of the cached result that is being loaded with
// ctx. BuildKit loads a result only for a last step, or as the input of a step that is not a cache hit.
func WillMount(ctx context.Context, users []*Build) bool {
	if Exporting(ctx) != nil {
		return false
	}
	step := compat.StepOf(ctx)
	return step == "" || len(users) == 0 || slices.ContainsFunc(users, func(b *Build) bool {
		always, isMounted := func(use) bool { return true }, func(u use) bool { return u.IsMounted }
		return b.graph.leadsTo(step, always, isMounted, b.WritesFiles.Load())
	})
}

// MountedOf returns the files of a step's result that the running builds' RUN steps mount and hash for their cache
// keys. isOnlyUse is set if, in each build, at most one step uses that result.
func (t *Tracker) MountedOf(step digest.Digest) (selected []compat.Selector, isOnlyUse bool) {
	isOnlyUse = true
	for _, b := range t.All() {
		b.graph.mu.Lock()
		uses := b.graph.uses[step]
		for _, u := range uses {
			isOnlyUse = isOnlyUse && u.by == uses[0].by
			if !u.isFileOp {
				selected = append(selected, u.Selected...)
			}
		}
		b.graph.mu.Unlock()
	}
	return selected, isOnlyUse
}
