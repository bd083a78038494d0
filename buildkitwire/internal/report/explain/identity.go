package explain

// This file recognizes a step, or a whole build, on another daemon.

import (
	"context"
	"slices"

	"github.com/moby/buildkit/solver"

	"github.com/lazylayer/lazylayer/internal/steplist"
)

// Fingerprint is equal in all builds in which a step can be a hit. It covers the keys of the step and of those below it, and
// the files that they take from the context. It leaves out other stages, whose files may be the same after any change.
//
// It is empty if BuildKit has not fetched such files. It may be called only once the step has run or is a hit.
func (b *Build) Fingerprint(ctx context.Context, v solver.Vertex) steplist.Hash {
	b.holdSources()
	return fingerprintOf(ctx, b.stepOf(v), map[*step]steplist.Hash{})
}

func fingerprintOf(ctx context.Context, s *step, known map[*step]steplist.Hash) steplist.Hash {
	if _, ok := known[s]; ok {
		return known[s]
	}
	parts := []steplist.Hash{s.described().Key}
	for _, in := range s.inputs {
		if in.hasFiles() {
			parts = append(parts, in.content(ctx))
		} else if in.IsBase && in.from.kind != steplist.Git { // a new commit may have the same files
			parts = append(parts, fingerprintOf(ctx, in.from, known))
		}
	}
	if known[s] = ""; !slices.Contains(parts, "") {
		known[s] = steplist.HashOf(parts...)
	}
	return known[s]
}

// Identify returns a hash of the keys of all of an exporting build's steps, and one for each set of files that they take.
func (b *Build) Identify(ctx context.Context) (steps steplist.Hash, files []steplist.Hash) {
	b.holdSources()
	var keys []steplist.Hash
	for _, v := range b.tracked.NeededSteps() {
		s := b.stepOf(v)
		if isExecuted(s.kind) || s.kind == steplist.Image {
			keys = append(keys, s.described().Key)
		}
		for _, in := range s.inputs {
			if content := in.content(ctx); content != "" {
				files = append(files, content)
			}
		}
	}
	slices.Sort(keys)
	slices.Sort(files)
	return steplist.HashOf(keys...), slices.Compact(files)
}
