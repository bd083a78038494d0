package sharedcache

// A client does not say which job it is. The next commit of one job can look just like another job of a matrix, so a
// build replaces an earlier one only on evidence. Otherwise both stay, up to a number.

import (
	"slices"

	"github.com/lazylayer/lazylayer/internal/steplist"
)

const (
	// MaxBuilds is the number of builds in a cache.
	MaxBuilds = 256
	// MaxBuildsOfJob must allow for a matrix whose jobs look alike.
	MaxBuildsOfJob = 16
	// A false match among the replaced files only keeps a build longer, so a few letters of each hash will do.
	maxReplaced, replacedLength = 24, 4
	// MaxFiles bounds [Summary.Files].
	MaxFiles = 64
)

// Succeed returns the builds that b leaves in a cache, in their order, and completes b's summary. isNewTo reports whether a
// build may have run at the same time as b. crowdedOut has the builds that go only because their job has too many.
func (b *Build) Succeed(earlier []Build, isNewTo func(Summary) bool) (kept, crowdedOut []Build) {
	runs := b.runs()
	var known, replaced []steplist.Hash
	for _, old := range earlier {
		if old.ID == b.ID && old.Used.Equal(b.Used) { // an attempt of the same export
			known, replaced = append(known, old.Repeated...), append(replaced, old.Replaced...)
			continue
		} else if old.ID == b.ID {
			known = slices.Concat(known, old.Files, old.Replaced)
		}
		if b.hasAllOf(old, runs) || b.isNextCommitOf(old) && !isNewTo(old.Summary) {
			replaced = slices.Concat(replaced, old.Files, old.Replaced)
		} else {
			kept = append(kept, old)
		}
	}
	b.Repeated, b.Replaced = common(b.Files, known), nil
	for _, files := range replaced {
		if len(b.Replaced) < maxReplaced && !has(b.Files, files) && !has(b.Replaced, files) {
			b.Replaced = append(b.Replaced, startOf(files))
		}
	}
	for i := b.surplusIn(kept); i >= 0; i = b.surplusIn(kept) {
		crowdedOut, kept = append(crowdedOut, kept[i]), slices.Delete(kept, i, i+1)
	}
	return kept, crowdedOut
}

func startOf(hash steplist.Hash) steplist.Hash { return hash[:min(len(hash), replacedLength)] }

func has(all []steplist.Hash, hash steplist.Hash) bool {
	return slices.ContainsFunc(all, func(other steplist.Hash) bool { return startOf(other) == startOf(hash) })
}

func common(a, b []steplist.Hash) []steplist.Hash {
	return slices.DeleteFunc(slices.Clone(a), func(hash steplist.Hash) bool { return !has(b, hash) })
}

// mayRemove is false for what a failed build must leave alone, and for other jobs.
func (b *Build) mayRemove(old Build) bool { return old.ID == b.ID && (old.HasFailed || !b.HasFailed) }

// hasAllOf takes any hit for enough if old is from before there were summaries.
func (b *Build) hasAllOf(old Build, runs map[run]bool) bool {
	if old.ID == "" {
		return !b.HasFailed && shareIn(old.runs(), runs) > 0
	}
	return b.mayRemove(old) && shareIn(old.runs(), runs) == 1
}

// isNextCommitOf is false if old has other files that have come twice, such as the main branch's lock file. Those are likely
// to come again.
func (b *Build) isNextCommitOf(old Build) bool {
	same := len(common(old.Files, b.Files))
	isSameProject := b.Project != "" && b.Project == old.Project || same >= max(len(old.Files)-1, min(len(old.Files), 1))
	return b.mayRemove(old) && old.Steps == b.Steps && isSameProject && len(common(old.Repeated, b.Files)) == len(old.Repeated)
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
