package cachemounts

// This file fills a new mount from a stored mount.

import (
	"context"
	"errors"
	"fmt"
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

// seed is the stored mount that serves as the lower layer under a mount's directory.
type seed struct {
	storedmount.Stored
	listing []byte
	served  *lazyworker.StoredMount // nil until a step needs it
}

// prefetch returns at once. Its requests end with the step or the build.
func (b *Build) prefetch(ctx context.Context, stored storedmount.Stored) {
	b.GoWith(ctx, func(ctx context.Context) { b.manager.Lazy.PrefetchStored(ctx, stored) })
}

func (s *seed) mountOverlay(ctx context.Context, m *mount, users []*Build) (err error) {
	if s.served == nil {
		if len(users) > 0 {
			users[0].prefetch(ctx, s.Stored)
		}
		if s.served, err = m.manager.Lazy.ServeStored(ctx, s.Stored, s.listing); err != nil {
			return err
		}
	}
	dir, err := m.directory(ctx)
	if err == nil {
		m.overlay, err = s.served.Overlay(ctx, dir.path)
	}
	return err
}

func (s *seed) unmount(ctx context.Context) {
	if s.served != nil {
		if err := s.served.Close(); err != nil {
			bklog.G(ctx).Warnf("cache mount %s: %v", s.Name, err)
		}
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
			how, cause = m.startFrom(ctx, c)
			if cause == nil {
				m.isNew.Store(false)
				noteStarted(ctx, users, c, how)
				return m.changeNotes(func(n *notes) { *n = notes{union(n.Targets, c.Targets), c.Peers, unrestored} })
			}
			if err := errors.Join(m.empty(ctx), context.Cause(ctx)); err != nil {
				return err
			}
			for _, b := range append(users, c.cache.build) {
				b.noteFailure(cause, c.Listing)
			}
			warn(ctx, users, fmt.Sprintf("cache mount %s cannot start from %s", c.Name, c.cache.name), cause)
		}
		if !isDamage(cause) {
			unrestored = time.Now()
		}
	}
	if err := context.Cause(ctx); err != nil {
		return err
	}
	m.isNew.Store(false)
	m.manager.noteEmpty(ctx, m, users, sessions)
	return m.changeNotes(func(n *notes) { n.Peers, n.Unrestored = nil, unrestored })
}

// started says how a mount got its files.
type started struct {
	way        layer.State
	whyNotLazy error
}

func (m *mount) startFrom(ctx context.Context, c candidate) (how started, err error) {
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
	root, err := c.Tree(listing)
	if err != nil {
		return how, err
	} else if how.whyNotLazy == nil && root.HasOverlayXattrs() {
		how.whyNotLazy = errors.New("it has overlayfs's own extended attributes")
	}
	m.noteFilled(root, c.Inputs(listing))
	if how.whyNotLazy == nil {
		served, err := manager.Lazy.ServeStored(ctx, c.Stored, listing)
		if err == nil {
			m.seed, how.way = &seed{c.Stored, listing, served}, layer.Lazy
			for _, blob := range c.Blobs() {
				manager.Locations.MarkDeferred(blob.Digest)
			}
			return how, errors.Join(m.saveState(state{Below: &c.Stored}), storedmount.SetAttributes(dir.path, root))
		} else if fault := layer.FaultOf(err); fault == layer.Unavailable || fault == layer.Corrupt {
			return how, err
		}
		how.whyNotLazy = err
	}
	if err := errors.Join(m.saveState(state{}), disk.Empty(dir.path)); err != nil {
		return how, err
	}
	if m.known, err = storedmount.Extract(ctx, root, dir.path, c.Packs, manager.Blobs.BulkSource); err != nil {
		return how, err
	}
	m.since, how.way = time.Now(), layer.Extracted
	return how, m.clearState()
}

// resume prepares a mount that an earlier step or daemon left as an overlay on a stored mount. If that fails, resume
// empties the mount and marks it as new.
func (m *mount) resume(ctx context.Context, users []*Build) error {
	s, isSet := stateOf(m.record)
	if !isSet {
		return nil
	}
	if s.Below != nil {
		err := m.loadSeed(ctx, s, users)
		if err == nil || ctx.Err() != nil {
			return err
		}
		warn(ctx, users, "cache mount "+s.Below.String()+" is dropped", err)
	}
	m.isNew.Store(true)
	return m.empty(ctx)
}

// loadSeed loads the stored mount under the mount's directory. It first checks that the directory is intact, and that
// one of the builds can reach the stored mount's blobs.
func (m *mount) loadSeed(ctx context.Context, s state, users []*Build) error {
	dir, err := m.directory(ctx)
	if err != nil {
		return err
	} else if s.Swap != 0 || s.isTorn(dir.path) {
		return errors.New("the daemon or its machine went down before all its files were there")
	}
	m.name.Store(&s.Below.Name)
	// A running build may need what it has written. Reads go through that build's session, and fail safely without it.
	if len(m.manager.openersOf(m)) == 0 {
		if err := checkReach(ctx, *s.Below, users); err != nil {
			return err
		}
	}
	if m.seed != nil {
		return nil
	}
	loaded := &seed{Stored: *s.Below}
	if s.Listing == (storedmount.Blob{}) {
		loaded.listing, err = s.Below.FetchListing(ctx, m.manager.Blobs.Source)
	} else {
		loaded.Listing = s.Listing
		loaded.listing, err = m.record.GetExternal(listingKey)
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
