package sharedcache

// A client does not say which job it is. The next commit of one job can look just like another job of a matrix, so a
// build replaces an earlier one only on evidence. Otherwise both stay, up to a number.

import (
	"slices"

	"github.com/lazylayer/lazylayer/internal/steplist"
)

const (
	// MaxBuilds is the number of builds in a cache, and MaxBuildsOfJob that for one job.
	MaxBuilds      = 256
	MaxBuildsOfJob = 16
	maxReplaced    = 8
	// MaxFiles bounds [Summary.Files].
	MaxFiles = 64
)

// Succeed returns the builds that b leaves in a cache, in their order, and completes b's summary. crowdedOut has the
// builds that go only because their job has too many.
func (b *Build) Succeed(earlier []Build) (kept, crowdedOut []Build) {
	runs := b.runs()
	var known, replaced []steplist.Hash
	for _, old := range earlier {
		if old.ID == b.ID && old.Used.Equal(b.Used) { // an attempt of the same export
			known, replaced = append(known, old.Repeated...), append(replaced, old.Replaced...)
			continue
		} else if old.ID == b.ID {
			known = slices.Concat(known, old.Files, old.Replaced)
		}
		if b.replaces(old, runs) {
			replaced = slices.Concat(replaced, old.Files, old.Replaced)
		} else {
			kept = append(kept, old)
		}
	}
	b.Repeated, b.Replaced = common(b.Files, known), nil
	for _, files := range replaced {
		if len(b.Replaced) < maxReplaced && !slices.Contains(b.Files, files) && !slices.Contains(b.Replaced, files) {
			b.Replaced = append(b.Replaced, files)
		}
	}
	for i := b.surplusIn(kept); i >= 0; i = b.surplusIn(kept) {
		crowdedOut, kept = append(crowdedOut, kept[i]), slices.Delete(kept, i, i+1)
	}
	return kept, crowdedOut
}

func common(a, b []steplist.Hash) []steplist.Hash {
	return slices.DeleteFunc(slices.Clone(a), func(h steplist.Hash) bool { return !slices.Contains(b, h) })
}

// mayRemove is false for what a failed build must leave alone, and for other jobs.
func (b *Build) mayRemove(old Build) bool { return old.ID == b.ID && (old.HasFailed || !b.HasFailed) }

func (b *Build) replaces(old Build, runs map[run]bool) bool {
	if old.ID == "" { // the cache that b has had its hits from, before it had summaries
		return !b.HasFailed && shareIn(old.runs(), runs) > 0
	} else if !b.mayRemove(old) {
		return false
	} else if shareIn(old.runs(), runs) == 1 {
		return true
	}
	// Only the files differ. Files that have come twice, such as the main branch's lock file, are likely to come again.
	isSameProject := b.HasProject || len(common(b.Files, old.Files)) > 0 || slices.Equal(b.Files, old.Files)
	return old.Steps == b.Steps && isSameProject && len(common(old.Repeated, b.Files)) == len(old.Repeated)
}

// shareIn returns the share of some runs that are among others.
func shareIn(some, others map[run]bool) float64 {
	missing := 0
	for r := range some {
		if !others[r] {
			missing++
		}
	}
	return 1 - float64(missing)/float64(max(len(some), 1))
}

// surplusIn returns the position of a build that must go because b's job has too many, or -1. It picks the one that
// newer builds have most of, so that a frequent job of a matrix does not crowd out a rare one.
func (b *Build) surplusIn(kept []Build) int {
	surplus, largest, count, newer := -1, 0.0, 1, b.runs()
	for i, old := range kept {
		if !b.mayRemove(old) {
			continue
		}
		runs := old.runs()
		if share := shareIn(runs, newer); share >= largest {
			surplus, largest = i, share
		}
		for r := range runs {
			newer[r] = true
		}
		count++
	}
	if count <= MaxBuildsOfJob {
		return -1
	}
	return surplus
}
