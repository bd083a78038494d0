package cachemounts

// A step may rely on what an earlier step put into a mount, even if that step is a hit. So each copy of a mount lists the
// steps that have written to it. A new mount starts from a copy that has the build's hits. If there is none, they run.

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
	"github.com/lazylayer/lazylayer/internal/steplist"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// mark stands for one step's writes to the mount with one ID.
type mark = steplist.Hash

// markOf returns "" for a step that has no fingerprint.
func markOf(fingerprint steplist.Hash, id string) mark {
	if fingerprint == "" {
		return ""
	}
	return steplist.HashOf(string(fingerprint), id)
}

// fingerprintOf returns "" if none of the builds has the step.
func fingerprintOf(ctx context.Context, step digest.Digest, users ...*Build) (fingerprint steplist.Hash) {
	for _, b := range users {
		if v := b.Vertex(step); v != nil && fingerprint == "" {
			b.Try(func() { fingerprint = explain.Of(b.Build).Fingerprint(ctx, v) })
		}
	}
	return fingerprint
}

// marksOfSteps returns the marks of all of an exporting build's steps, by the ID of the mount.
func (b *Build) marksOfSteps(ctx context.Context) map[string][]mark {
	marks := map[string][]mark{}
	for _, s := range b.steps() {
		if fingerprint := fingerprintOf(ctx, s.vertex, b); fingerprint != "" {
			for _, id := range s.written {
				marks[id] = append(marks[id], markOf(fingerprint, id))
			}
		}
	}
	for _, all := range marks {
		slices.Sort(all)
	}
	return marks
}

// noteWrites is for a step that has succeeded, and still has its mounts.
func (m *Manager) noteWrites(a *attempt) error {
	for _, opened := range a.opened {
		added := markOf(a.fingerprint(), opened.id())
		if !opened.isWritable || added == "" || opened.resets.Load() != opened.resetsAtStart {
			continue
		}
		for _, b := range m.buildsOf(a.sessions) {
			b.ran.Store(added, struct{}{})
		}
		if err := opened.changeNotes(func(n *notes) { n.Writers = n.Writers.With(added) }); err != nil {
			return err
		}
	}
	return nil
}

func (b *Build) hasRun(step mark) bool {
	_, ok := b.ran.Load(step)
	return ok
}

// CheckHit returns an error if a hit for step would leave a later step without what was put into its mount.
func (m *Manager) CheckHit(ctx context.Context, users []*builds.Build, step digest.Digest) error {
	for _, b := range builds.StatesOf[*Build](users...) {
		check, _ := b.hits.LoadOrStore(step, sync.OnceValue(func() error { return b.checkHit(ctx, step) }))
		if err := check(); err != nil {
			return err
		}
	}
	return nil
}

// checkHit relies on BuildKit loading a result only for a step that is about to run, or for an output.
func (b *Build) checkHit(ctx context.Context, hit digest.Digest) error {
	if !b.carriesMounts() || b.refusesMounts {
		return nil
	}
	steps, isUsedLater := b.steps(), map[string]bool{}
	for _, s := range steps {
		if b.IsBelow(hit, s.vertex) {
			for id := range s.targets {
				isUsedLater[id] = true
			}
		}
	}
	for _, s := range steps {
		for _, id := range s.written {
			if !isUsedLater[id] || s.vertex != hit && !b.IsBelow(s.vertex, hit) || !b.carries(ctx, id, s.targets[id]) {
				continue
			}
			needed := markOf(fingerprintOf(ctx, s.vertex, b), id)
			if needed != "" && !b.hasRun(needed) && !b.reserve(ctx, id, needed) && !b.isUnstored(needed) {
				return explain.MountLacksWrites{Mount: storedmount.Name{ID: id}}
			}
		}
	}
	return nil
}

// carries reports whether a mount travels with this build's caches. If not, a hit leaves it empty, as in stock.
func (b *Build) carries(ctx context.Context, id string, targets []string) bool {
	if b.isRetired(id) || b.unreadImport() != nil {
		return false
	}
	return slices.ContainsFunc(b.exports, func(o *ExportOptions) bool { return o.wants(id, targets) }) ||
		slices.ContainsFunc(b.candidates(ctx), func(c candidate) bool { return c.ID == id })
}

// isUnstored reports whether running a step again would not help the next build, because its mount cannot be stored.
func (b *Build) isUnstored(step mark) bool {
	return slices.ContainsFunc(b.ImportedBuilds(), func(s sharedcache.Summary) bool { return slices.Contains(s.Unstored, step) })
}

// reserve reports whether the mount with an ID has a step's writes, or will start from a copy that has them.
func (b *Build) reserve(ctx context.Context, id string, needed mark) bool {
	b.reserving.Lock()
	defer b.reserving.Unlock()
	// Note the need first, so that a mount which starts meanwhile either sees it, or is seen to have started.
	before := b.neededIn(id)
	all := append(slices.Clip(before), needed)
	b.needs.Store(id, all)
	hasStarted, isMet := false, false
	for _, m := range b.manager.allMounts(ctx) {
		if m.id() == id {
			_ = m.withLock(ctx, func() error { // if ctx has ended, the answer no longer matters
				if !m.isNew.Load() {
					hasStarted, isMet = true, isMet || m.notes().Writers.Count(needed) == 1
				}
				return nil
			})
		}
	}
	hasAll := func(c candidate) bool { return c.ID == id && c.Writers.Count(all...) == len(all) }
	if !isMet && (hasStarted || !slices.ContainsFunc(b.candidates(ctx), hasAll)) {
		b.needs.Store(id, before)
		return false
	}
	return true
}

func (b *Build) neededIn(id string) []mark {
	needed, _ := b.needs.Load(id)
	return needed
}

// sortByNeeds puts first the copies that have most of what the builds' hits have written. Next come those that were last
// used together with such a copy of another mount, because of two that were not, one may have to start empty.
func sortByNeeds(ctx context.Context, all []candidate, users ...*Build) {
	needsMet := func(c candidate) (count int) {
		for _, b := range users {
			count += c.Writers.Count(b.neededIn(c.ID)...)
		}
		return count
	}
	chosen := map[storedmount.Name]candidate{}
	for _, b := range users {
		for _, c := range b.candidates(ctx) {
			if best, ok := chosen[c.Name]; needsMet(c) > 0 && (!ok || needsMet(c) > needsMet(best)) {
				chosen[c.Name] = c
			}
		}
	}
	misfits := func(c candidate) (count int) {
		for _, other := range chosen {
			if other.Peers[c.String()] != c.Peers[other.String()] {
				count++
			}
		}
		return count
	}
	slices.SortStableFunc(all, func(x, y candidate) int { return cmp.Or(needsMet(y)-needsMet(x), misfits(x)-misfits(y)) })
}
