package cachemounts

// This file fills a new mount from a stored mount.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/bklog"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/storedmount"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

// seed is the stored mount that a lazy mount reads from.
type seed struct {
	storedmount.Stored
	files  storedmount.LazyFiles
	served *lazyworker.CacheMount // nil until a step needs it
	// overlaid is the blob of the listing, if an earlier release has left files as the upper directory of an overlay.
	overlaid []byte
}

// prefetch returns at once. Its requests end with the step or the build.
func (b *Build) prefetch(ctx context.Context, stored storedmount.Stored) {
	b.GoWith(ctx, func(ctx context.Context) { b.manager.Lazy.PrefetchStored(ctx, stored) })
}

// begin readies the lazy mount for steps.
func (s *seed) begin(ctx context.Context, lazy *lazyworker.Worker, users []*Build) (err error) {
	if s.served == nil {
		if len(users) > 0 {
			users[0].prefetch(ctx, s.Stored)
		}
		if s.served, err = lazy.ServeCacheMount(ctx, s.Stored, nil, s.files); err != nil {
			return err
		}
	}
	return s.served.Begin(ctx)
}

// failure returns why a read of a running step has failed. s may be nil.
func (s *seed) failure() error {
	if s == nil || s.served == nil {
		return nil
	}
	return s.served.Failure()
}

// unmount accepts a nil s.
func (s *seed) unmount(ctx context.Context) {
	if s == nil || s.served == nil {
		return
	}
	if err := s.served.Close(); err != nil {
		bklog.G(ctx).Warnf("cache mount %s: %v", s.Name, err)
	}
	s.served = nil
}

func (m *mount) dropSeed(ctx context.Context) {
	if m.seed != nil {
		m.seed.unmount(ctx)
		m.manager.Lazy.DropChunks(ctx, m.seed.Stored)
	}
	m.seed = nil
}

// startIfNew fills a new mount from the first import that has a usable copy.
func (m *mount) startIfNew(ctx context.Context, sessions session.Group) error {
	if !m.isNew.Load() {
		return nil
	}
	users := m.manager.buildsOf(sessions)
	var unrestored time.Time // set if a sound copy is passed over
	if slices.ContainsFunc(users, func(b *Build) bool { return b.unreadImport() != nil }) {
		unrestored = time.Now()
	}
	for _, c := range m.manager.candidatesFor(ctx, m, users, sessions) {
		cause := c.cache.build.failureOf(c.Stored)
		if cause == nil {
			var how started
			how, cause = m.startFrom(ctx, c, users)
			if cause == nil {
				m.isNew.Store(false)
				noteStarted(ctx, users, c, how)
				return m.changeNotes(func(n *notes) {
					*n = notes{union(n.Targets, c.Targets), c.Peers, unrestored, c.Listing.Digest, c.Writers}
				})
			}
			if err := errors.Join(m.empty(ctx), context.Cause(ctx)); err != nil {
				return err
			}
			for _, b := range append(users, c.cache.build) {
				b.noteFailure(cause, c.Listing)
			}
			warn(ctx, users, fmt.Sprintf("cache mount %s cannot start from %s", c.Name, c.cache.name), cause)
		}
		if !storedmount.IsDamage(cause) {
			unrestored = time.Now()
		}
	}
	if err := context.Cause(ctx); err != nil {
		return err
	}
	m.isNew.Store(false)
	m.manager.noteEmpty(ctx, m, users, sessions)
	return m.changeNotes(func(n *notes) { n.Peers, n.Unrestored, n.Writers = nil, unrestored, storedmount.Writers{} })
}

// started says how a mount got its files.
type started struct {
	way        layer.State
	whyNotLazy error
}

func (m *mount) startFrom(ctx context.Context, c candidate, users []*Build) (how started, err error) {
	manager := m.manager
	dir, dirErr := m.directory(ctx)
	if err := errors.Join(dirErr, c.register(ctx)); err != nil {
		return how, err
	}
	defer manager.Waits.Show(ctx, c.has)()
	how.whyNotLazy = c.whyNotLazy()
	if how.whyNotLazy == nil {
		c.cache.build.prefetch(ctx, c.Stored)
	}
	listing, err := c.FetchListing(ctx, manager.Blobs.Source)
	if err != nil {
		return how, err
	}
	m.inputs, m.areInputsSaved, m.ages = c.Inputs(listing), false, ages{}
	if err := errors.Join(m.saveState(state{}), disk.Empty(dir.path)); err != nil {
		return how, err
	}
	if how.whyNotLazy == nil {
		how.way, how.whyNotLazy = layer.Lazy, m.mountLazily(ctx, c.Stored, listing, dir)
		if how.whyNotLazy == nil {
			return how, m.saveState(state{Lazy: &c.Stored})
		} else if layer.FaultOf(how.whyNotLazy) == layer.Unavailable && !storedmount.IsDamage(how.whyNotLazy) {
			return how, how.whyNotLazy
		}
	}
	how.way = layer.Extracted
	return how, m.extract(ctx, c.Stored, listing, dir, users)
}

func (m *mount) mountLazily(ctx context.Context, stored storedmount.Stored, listing []byte, dir directory) error {
	files := storedmount.LazyFiles(dir.path)
	served, err := m.manager.Lazy.ServeCacheMount(ctx, stored, listing, files)
	if err != nil {
		return errors.Join(err, disk.Empty(dir.path))
	}
	m.seed = &seed{Stored: stored, files: files, served: served}
	for _, blob := range stored.Blobs() {
		m.manager.Locations.MarkDeferred(blob.Digest)
	}
	return nil
}

// extract verifies every chunk, so it finds all of a mount's damage at once.
func (m *mount) extract(ctx context.Context, stored storedmount.Stored, listing []byte, dir directory, users []*Build) error {
	tree, err := stored.Tree(listing)
	if err != nil {
		return err
	}
	known, damage, err := storedmount.Extract(ctx, tree, dir.path, m.manager.Blobs.BulkSource)
	if err != nil {
		return err
	}
	warnOfDamage(ctx, users, stored.Name, damage)
	m.extracted = time.Now()
	m.known, m.damaged = known, slices.AppendSeq(m.damaged, maps.Keys(damage.Causes))
	return m.clearState()
}

func warnOfDamage(ctx context.Context, users []*Build, name storedmount.Name, damage *storedmount.Damage) {
	if damage.Files > 0 {
		warn(ctx, users, fmt.Sprintf("cache mount %s loses %s to damage", name, countOfFiles(damage.Files)), damage.Cause())
	}
}

// resume prepares a mount that an earlier step or daemon left lazy. If that fails, resume empties the mount and marks
// it as new.
func (m *mount) resume(ctx context.Context, users []*Build) error {
	s, isSet := stateOf(m.record)
	if !isSet {
		return nil
	}
	if s.stored() != nil {
		err := m.loadSeed(ctx, users)
		if err == nil && m.seed.overlaid != nil {
			err = m.extractOverlay(ctx)
		}
		if err == nil || ctx.Err() != nil {
			return err
		}
		warn(ctx, users, "cache mount "+s.stored().String()+" is dropped", err)
	}
	m.isNew.Store(true)
	return m.empty(ctx)
}

// extractOverlay turns an earlier release's lazy mount into a plain directory.
func (m *mount) extractOverlay(ctx context.Context) error {
	tree, err := m.scan(ctx, m.seed.Name)
	if err != nil {
		return err
	}
	return m.extractBeside(ctx, tree, func(swap func() error) error { return swap() })
}

// loadSeed sets the mount's seed, if the mount is lazy. It first checks that the directory is intact, and that one of
// the builds can reach the stored mount's blobs.
func (m *mount) loadSeed(ctx context.Context, users []*Build) error {
	s, _ := stateOf(m.record)
	if s.stored() == nil {
		return nil
	}
	dir, err := m.directory(ctx)
	if err != nil {
		return err
	} else if s.Swap != 0 || s.isTorn(dir.path) {
		return errors.New("the daemon or its machine went down before all its files were there")
	}
	m.name.Store(&s.stored().Name)
	// A running build may need what it has written. Reads go through that build's session, and fail safely without it.
	if len(m.manager.openersOf(m)) == 0 {
		if err := checkReach(ctx, *s.stored(), users); err != nil {
			return err
		}
	}
	if m.seed != nil {
		return nil
	}
	loaded := &seed{Stored: *s.stored(), files: storedmount.LazyFiles(dir.path)}
	if s.Listing != (storedmount.Blob{}) {
		loaded.Listing = s.Listing
		loaded.overlaid, err = m.record.GetExternal(listingKey)
	} else if s.Below != nil {
		loaded.overlaid, err = s.Below.FetchListing(ctx, m.manager.Blobs.Source)
	}
	if err == nil {
		m.seed = loaded
	}
	return err
}

// checkReach returns an error if there are builds, and none of them can reach the stored mount's blobs.
func checkReach(ctx context.Context, stored storedmount.Stored, users []*Build) (err error) {
	// Other steps share the answers, so those must not depend on this step's cancellation.
	ctx = context.WithoutCancel(ctx)
	for _, b := range users {
		if b.hasStarted(stored.Listing) {
			return nil
		}
		var probes errgroup.Group
		for _, blob := range stored.Blobs() {
			probes.Go(func() error {
				return b.Check(blob.Digest, func() error { return b.Reach(ctx, blob.Digest, blob.Descriptor()) })
			})
		}
		err = probes.Wait()
		if err == nil {
			return nil
		}
	}
	return err
}
