package explain

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// Import is the outcome of importing one cache.
type Import struct {
	// Name is for messages, and holds no secret.
	Name string
	// IsMissing is set if nothing is stored under that name. HasFailed is set if the import failed for another reason.
	IsMissing, HasFailed bool
	// StepLists has the encoded lists. Builds says whose they are.
	StepLists []string
	Builds    []sharedcache.Summary

	decoded func() []*storedList
}

// Imported tells the given builds about a cache.
func Imported(users []*builds.Build, imported Import) {
	imported.decoded = sync.OnceValue(func() (lists []*storedList) {
		for _, text := range imported.StepLists {
			list, err := steplist.Decode(text)
			if err != nil {
				continue // the explanation reports a damaged list
			}
			stored, hash := newStoredList(list, imported.Name), steplist.HashOf(text)
			for _, build := range imported.Builds {
				if build.List == hash {
					stored.builds = append(stored.builds, build)
				}
			}
			lists = append(lists, stored)
		}
		return lists
	})
	for _, b := range builds.StatesOf[*Build](users...) {
		b.mu.Lock()
		b.imports = append(b.imports, imported)
		// Imports finish in any order, and the same build should always get the same lines.
		slices.SortStableFunc(b.imports, func(a, b Import) int { return strings.Compare(a.Name, b.Name) })
		b.mu.Unlock()
	}
}

func (b *Build) imported() (imports []Import, lists []*storedList) {
	b.mu.Lock()
	imports = slices.Clone(b.imports)
	b.mu.Unlock()
	for _, imported := range imports {
		lists = append(lists, imported.decoded()...)
	}
	return imports, lists
}

// storedList is the step list of an imported cache.
type storedList struct {
	*steplist.List
	cacheName string
	builds    []sharedcache.Summary // that wrote this list
	// lineages has, for each step, a hash of its key and of the keys of all steps below it. Two steps with the same
	// lineage can differ only in the files that they, or the steps below them, copy or mount.
	lineages  []steplist.Hash
	byLineage map[steplist.Hash][]int
}

func newStoredList(list *steplist.List, cacheName string) *storedList {
	l := &storedList{List: list, cacheName: cacheName, byLineage: map[steplist.Hash][]int{}}
	for i, old := range list.Steps {
		parts := []steplist.Hash{old.Key}
		for _, in := range old.Inputs {
			if in.IsBase {
				parts = append(parts, l.lineages[in.Step])
			}
		}
		l.lineages = append(l.lineages, steplist.HashOf(parts...))
		l.byLineage[l.lineages[i]] = append(l.byLineage[l.lineages[i]], i)
	}
	return l
}

// twinOf returns the stored step that has the same lineage as s, or nil.
func (l *storedList) twinOf(s *step) *steplist.Step {
	return l.mostSimilar(s, l.byLineage[s.lineage()])
}

// mostSimilar picks one of the given positions: by its text first, then by its stage, and then by its number.
func (l *storedList) mostSimilar(s *step, positions []int) (best *steplist.Step) {
	now, bestScore := s.described(), -1
	for _, position := range positions {
		old, score := &l.Steps[position], 0
		for _, isSame := range []bool{
			old.TextHash == now.TextHash, old.Stage == now.Stage,
			old.Platform == now.Platform, old.Target == now.Target, old.Number == now.Number,
		} {
			score *= 2
			if isSame {
				score++
			}
		}
		if score > bestScore {
			best, bestScore = old, score
		}
	}
	return best
}

// mostSimilarOf is mostSimilar among the steps that match.
func (l *storedList) mostSimilarOf(s *step, matches func(steplist.Step) bool) *steplist.Step {
	var positions []int
	for i, old := range l.Steps {
		if matches(old) {
			positions = append(positions, i)
		}
	}
	return l.mostSimilar(s, positions)
}

// hasSameBase reports whether a stored step lies directly on the same steps as s does.
func (l *storedList) hasSameBase(old steplist.Step, s *step) bool {
	bases := slices.DeleteFunc(slices.Clone(old.Inputs), func(in steplist.Input) bool { return !in.IsBase })
	isSame := func(in steplist.Input, base *step) bool { return l.lineages[in.Step] == base.lineage() }
	return slices.EqualFunc(bases, s.bases(), isSame)
}

// lastUse returns the zero time unless a build of the job wrote the list.
func (l *storedList) lastUse(job steplist.Hash) (last time.Time) {
	for _, build := range l.builds {
		if build.ID == job && build.Used.After(last) {
			last = build.Used
		}
	}
	return last
}

// closestList returns the list to compare a step with. It prefers the same job's lists, because a job can be any of several
// that look alike. Of those, it takes the one that has most of the steps at and below s, and then the latest.
func (b *Build) closestList(ctx context.Context, s *step, lists []*storedList) *storedList {
	job := b.tracked.Job.ID
	isOthers := func(l *storedList) bool { return l.lastUse(job).IsZero() }
	if own := slices.DeleteFunc(slices.Clone(lists), isOthers); len(own) > 0 {
		lists = own
	}
	return slices.MaxFunc(lists, func(x, y *storedList) int {
		return cmp.Or(newComparison(b, x).likeness(ctx, s)-newComparison(b, y).likeness(ctx, s), x.lastUse(job).Compare(y.lastUse(job)))
	})
}

// likeness counts the steps at and below s that the list has too. A step counts double if it has the same files.
func (c *comparison) likeness(ctx context.Context, s *step) (count int) {
	if twin := c.twinOf(s); twin != nil {
		count++
		if c.changedInput(ctx, s, twin) == nil {
			count++
		}
	}
	if bases := s.bases(); len(bases) > 0 {
		count += c.likeness(ctx, bases[0])
	}
	return count
}
