package cachemounts

// This file reports on each mount, in the progress output and in the build's summary.

import (
	"context"
	"fmt"
	"slices"

	"github.com/docker/go-units"
	"github.com/moby/buildkit/session"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/account"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// These are the ways in which a build can get a mount, in addition to the states that layers have.
const (
	wayEmpty layer.State = "empty"
	wayKept  layer.State = "kept"
)

type report struct {
	account.CacheMount
	name storedmount.Name
	// read lists the blobs whose download cost is attributed to the mount.
	read []storedmount.Blob
}

// change calls edit on the build's report for a mount, while holding the build's lock.
func (b *Build) change(name storedmount.Name, edit func(*report)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	i := slices.IndexFunc(b.reports, func(r *report) bool { return r.name == name })
	if i < 0 {
		added := &report{CacheMount: account.CacheMount{ID: name.AsTyped(), Way: layer.Unused}, name: name}
		i, b.reports = len(b.reports), append(b.reports, added)
	}
	edit(b.reports[i])
}

func (r *report) reads(stored storedmount.Stored) {
	for _, blob := range stored.Blobs() {
		if !slices.Contains(r.read, blob) {
			r.read = append(r.read, blob)
		}
	}
}

// hasStarted reports whether the build itself has just started a mount from that listing.
func (b *Build) hasStarted(listing storedmount.Blob) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.ContainsFunc(b.reports, func(r *report) bool { return r.Way == layer.Lazy && slices.Contains(r.read, listing) })
}

func reportAsNotExported(ctx context.Context, name storedmount.Name, why error) {
	builds.Tell(ctx, fmt.Sprintf("cache mount %s does not travel with the cache: %.400s", name, why))
}

func size(bytes int64) string { return units.HumanSizeWithPrecision(float64(bytes), 3) }

func countOfFiles(count int) string {
	if count == 1 {
		return "1 file"
	}
	return fmt.Sprintf("%d files", count)
}

func contentsOf(stored storedmount.Stored) string {
	return size(stored.Size) + " in " + countOfFiles(stored.Files)
}

func (m *Manager) noteWay(stored storedmount.Stored, way layer.State) {
	for _, blob := range stored.Blobs() {
		m.Table.InCacheMount(blob.Digest, blob.Size, way, "part of cache mount "+stored.String())
	}
}

func noteStarted(ctx context.Context, users []*Build, c candidate, how started) {
	c.cache.build.manager.noteWay(c.Stored, how.way)
	way := "mounted lazily"
	if how.whyNotLazy != nil {
		way = fmt.Sprintf("extracted: %.400s", how.whyNotLazy)
	}
	builds.Tell(ctx, fmt.Sprintf("cache mount %s starts from %s: %s, %s", c.Name, c.cache.name, contentsOf(c.Stored), way))
	for _, b := range users {
		b.change(c.Name, func(r *report) {
			r.Way, r.From, r.Files, r.Size = how.way, c.cache.name, c.Files, c.Size
			r.reads(c.Stored)
		})
	}
}

// carriesMounts reports whether the build imports or exports cache mounts. If not, its output should look as in
// stock.
func (b *Build) carriesMounts() bool { return len(b.exports) > 0 || b.importsMounts() }

func (m *Manager) noteEmpty(ctx context.Context, mount *mount, users []*Build, sessions session.Group) {
	if !slices.ContainsFunc(users, (*Build).carriesMounts) {
		return
	}
	name, err := mount.nameIn(ctx, sessions)
	if err != nil {
		reportAsNotExported(ctx, name, err)
		return
	}
	why := "no imported cache has it"
	for _, b := range users {
		b.change(name, func(r *report) {
			r.Way, r.From, r.Files, r.Size = wayEmpty, "", 0, 0
			if b.retired[name.ID] {
				why = "a step with it has no-cache"
			} else if len(b.failures) > 0 {
				why = "no imported copy could be used"
			}
		})
	}
	builds.Tell(ctx, fmt.Sprintf("cache mount %s starts empty: %s", name, why))
}

// noteOpened records that one of the build's steps has opened the mount. The caller must hold the mount's lock.
func (b *Build) noteOpened(ctx context.Context, m *mount, sessions session.Group) {
	b.mu.Lock()
	isFirst := !slices.Contains(b.mounts, m)
	if isFirst {
		b.mounts = append(b.mounts, m)
	}
	b.mu.Unlock()
	if !isFirst || !b.carriesMounts() && m.seed == nil {
		return
	}
	name, err := m.nameIn(ctx, sessions)
	if err != nil {
		return
	}
	wasHere := false
	b.change(name, func(r *report) {
		wasHere = r.Way == layer.Unused
		if wasHere {
			r.Way = wayKept
		}
		if m.seed != nil {
			r.reads(m.seed.Stored)
		}
	})
	if wasHere {
		builds.Tell(ctx, fmt.Sprintf("cache mount %s is the one that this daemon has already", name))
	}
}

// Summary returns what has become of each mount.
func (b *Build) Summary() (mounts []account.CacheMount) {
	costs := b.manager.Table.Costs()
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, r := range b.reports {
		mount := r.CacheMount
		mount.Cost = b.costOf(r, costs)
		mounts = append(mounts, mount)
	}
	return mounts
}

// costOf returns what the build has fetched for one mount, given the daemon's current costs.
func (b *Build) costOf(r *report, costs map[digest.Digest]layer.Cost) (cost layer.Cost) {
	for _, blob := range r.read {
		cost = cost.Plus(costs[blob.Digest].Since(b.costsBefore[blob.Digest]))
	}
	return cost
}
