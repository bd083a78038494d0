package builds

// How a build's steps use each other. BuildKit resolves a result's last step first, and that leads to all others.

import (
	"context"
	"slices"
	"sync"

	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/compat"
)

type graph struct {
	mu sync.Mutex
	// uses has an entry for each known step. That of a last step is empty.
	uses     map[digest.Digest][]use
	vertices map[digest.Digest]solver.Vertex
}

// use is one step's, of another.
type use struct {
	compat.Input
	by       digest.Digest
	isFileOp bool
}

// NoteStep is told of each step that BuildKit resolves for some sessions.
func (t *Tracker) NoteStep(v solver.Vertex, sessions []string) {
	for _, b := range t.Of(sessions) {
		b.graph.mu.Lock()
		b.graph.add(v)
		b.graph.mu.Unlock()
	}
}

func (g *graph) add(v solver.Vertex) {
	if _, isKnown := g.uses[v.Digest()]; isKnown {
		return
	}
	g.uses[v.Digest()], g.vertices[v.Digest()] = nil, v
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

// Having returns the running builds that have a step.
func (t *Tracker) Having(step digest.Digest) []*Build {
	return slices.DeleteFunc(t.all(), func(b *Build) bool { return b.Vertex(step) == nil })
}

// leadsTo follows a step's uses for as long as passes accepts them. It reports whether
// that reaches a use which found accepts, or a last step if atEnd is set.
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

// IsInResult reports whether a step's layer is one of the build's result, and not only of another stage.
func (b *Build) IsInResult(step digest.Digest) bool {
	return b.graph.leadsTo(step, func(u use) bool { return u.IsBase }, func(use) bool { return false }, true)
}

// WillMount reports whether one of the builds is about to read the files of the result that ctx loads from a cache.
// BuildKit loads only a last step's result, and those that a step needs which is no hit itself.
func WillMount(ctx context.Context, users []*Build) bool {
	if Exporting(ctx) != nil {
		return false
	}
	step := compat.StepOf(ctx)
	return step == "" || len(users) == 0 || slices.ContainsFunc(users, func(b *Build) bool {
		return b.graph.leadsTo(step, func(use) bool { return true }, func(u use) bool { return u.IsMounted }, b.WritesFiles.Load())
	})
}

// MountedOf returns what the RUN steps of the running builds mount of a step's result, and key by its contents.
// isOnlyUse is set if one step at most uses that result in each.
func (t *Tracker) MountedOf(step digest.Digest) (selected []compat.Selector, isOnlyUse bool) {
	isOnlyUse = true
	for _, b := range t.all() {
		b.graph.mu.Lock()
		uses := b.graph.uses[step]
		for _, u := range uses {
			if isOnlyUse = isOnlyUse && u.by == uses[0].by; !u.isFileOp {
				selected = append(selected, u.Selected...)
			}
		}
		b.graph.mu.Unlock()
	}
	return selected, isOnlyUse
}

// SessionsOf returns those of some builds.
func SessionsOf(users []*Build) session.Group {
	var ids []string
	for _, b := range users {
		ids = append(ids, b.session)
	}
	return session.NewGroup(ids...)
}
