package sequences

// This file compares two setups: fresh lazylayerd builders that get their cache mounts from a cache, and one stock
// builder that keeps its disk.

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// newWarmSequence returns a sequence in which every build exports a cache, and lists the latest cache first in its
// imports.
func newWarmSequence(seed uint64) sequence {
	d := dice{rand.New(rand.NewPCG(seed, 1))}
	p := &planner{dice: d, project: newProject(d, true)}
	first := p.project.source()
	for range 4 + d.IntN(3) {
		r := request{target: p.project.stages[len(p.project.stages)-1].name, export: p.newExport(), output: output{kind: tarOutput}}
		r.export.mode, r.export.withMounts, r.export.merges = "max", true, true
		if known := len(p.exported); known > 0 {
			if r.imports = []cache{p.exported[known-1]}; known > 1 && d.percent(40) {
				r.imports = append(r.imports, p.exported[d.IntN(known-1)])
			}
			if d.percent(50) {
				r.export.cache = r.imports[0]
			}
		}
		p.addBuilds(r)
		if d.percent(80) {
			p.add(oneOf(d, freshState, freshState, freshState, pruneAll, pruneCacheMounts, restart, idle))
		}
		p.addEdits(90)
	}
	return sequence{seed, first, p.actions, "TestSequencesAgainstAWarmBuilder"}
}

// onWarmBuilder adapts actions for the stock builder that keeps its disk. It turns all actions but builds into
// no-ops, and removes the builds' imports and exports.
func onWarmBuilder(actions []action) []action {
	actions = slices.Clone(actions)
	for i := range actions {
		if actions[i].kind != build {
			actions[i].kind = edit
			continue
		}
		r := actions[i].builds[0]
		r.imports, r.export = nil, nil
		actions[i].builds = []request{r}
	}
	return actions
}

// allowLinksAsCopies edits warm's recording to expect a copy where ours has a copy instead of a hard link, and
// reports whether it changed anything. BuildKit exports a step's hard link to a lower layer's file as a copy, so only
// the snapshot that the step itself made has the link.
func allowLinksAsCopies(warm, ours recording) (changed bool) {
	for i := range min(len(warm.outcomes), len(ours.outcomes)) {
		for j := range min(len(warm.outcomes[i].builds), len(ours.outcomes[i].builds)) {
			want, got := warm.outcomes[i].builds[j].files, ours.outcomes[i].builds[j].files
			file := slices.IndexFunc(want, func(line string) bool { return strings.HasPrefix(line, "data/a type 0 ") })
			link := slices.IndexFunc(want, func(line string) bool { return strings.HasPrefix(line, "data/hard type 1 ") })
			if file < 0 || link < 0 {
				continue
			}
			if asCopy := strings.Replace(want[file], "data/a", "data/hard", 1); slices.Contains(got, asCopy) {
				want[link], changed = asCopy, true
			}
		}
	}
	return changed
}

// mountStarts counts the builds that started a mount from a cache.
func (r recording) mountStarts() (count int64) {
	for _, o := range r.outcomes {
		if len(o.builds) > 0 && o.builds[0].startedMount {
			count++
		}
	}
	return count
}

func TestSequencesAgainstAWarmBuilder(t *testing.T) {
	t.Parallel()
	w := &world{registry: startRegistry(t)}
	w.bases = pushBases(t, w.registry)
	var started, seen, copied atomic.Int64
	var running errgroup.Group
	running.SetLimit(runtime.GOMAXPROCS(0))
	count := (*sequenceCount + 1) / 2
	for i := range count {
		s := newWarmSequence(*firstSeed + i)
		running.Go(func() error {
			t.Run(fmt.Sprint("seed ", s.seed), func(t *testing.T) {
				warm, err := w.play(t.Context(), harness.Buildkitd, onWarmBuilder(s.actions))
				require.NoError(t, err)
				ours, err := w.play(t.Context(), harness.Lazylayerd, s.actions)
				require.NoError(t, err)
				if allowLinksAsCopies(warm, ours) {
					copied.Add(1)
				}
				v := compare(s, warm, ours)
				require.NoError(t, v.stockErr, s.describe(v.last))
				require.Empty(t, v.extraHits, s.describe(v.last))
				require.Empty(t, v.differences, v.report(s, warm, ours))
				seen.Add(int64(v.compared[stepsSaw]))
				started.Add(ours.mountStarts())
			})
			return nil
		})
	}
	require.NoError(t, running.Wait())
	t.Logf("%d sequences: %d builds started a mount from a cache, and %d lines of what steps saw were compared. In %d, a hard link became a copy.",
		count, started.Load(), seen.Load(), copied.Load())
	if count >= 5 {
		require.GreaterOrEqual(t, started.Load(), int64(count/2), "too few mounts came from a cache")
		require.LessOrEqual(t, copied.Load(), int64(1+count/5), "too many hard links became copies")
	}
}
