package cachemounts

// This file chooses a build's own mounts for an export: those that its steps have opened, and those that it passes on.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// Export saves the build's cache mounts, unless options is nil. A mount that cannot be saved is left out, with a warning.
func (b *Build) Export(ctx context.Context, options *ExportOptions, occasion Occasion) Export {
	e := Export{
		Occasion: occasion, build: b, options: options, targets: b.manager.targetsOf(b), emptied: map[storedmount.Name]digest.Digest{},
	}
	if options == nil {
		return e
	} else if from := b.unreadImport(); from != nil && options.wantsAll() && !occasion.Merges {
		var parts []ocispec.Descriptor
		for blob := range from.Blobs() {
			if desc, location, ok := from.Find(ctx, storedmount.BlobKey(blob)); ok {
				b.register(desc, location)
				parts = append(parts, desc)
			}
		}
		return b.PassOnUnread(ctx, from.name, from.table, parts, from.failure())
	}
	marks := b.marksOfSteps(ctx)
	imported := e.importedCopies(ctx, marks)
	settled := e.saveOpened(ctx, imported, marks)
	for name, copies := range imported {
		if !settled[name] {
			e.Mounts = append(e.Mounts, Exported{Saved: storedmount.Saved{Stored: copies[0].Stored}, passedOnFrom: copies[0].cache.name})
		}
	}
	for i, mount := range e.Mounts {
		if e.targets[mount.ID] != nil {
			e.Mounts[i].Wanted = time.Now().UTC().Truncate(time.Hour)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(marks)) {
		e.Unstored = append(e.Unstored, slices.DeleteFunc(marks[id], func(m mark) bool { return !b.isUnstored(m) || b.hasRun(m) })...)
	}
	return e
}

// PassOnUnread exports exactly the mounts of a cache whose table is out of reach, so that they are not replaced.
func (b *Build) PassOnUnread(ctx context.Context, from string, table ocispec.Descriptor, parts []ocispec.Descriptor, cause error) Export {
	warn(ctx, []*Build{b}, "the cache mounts in "+from+" are passed on, and this build's are not exported", cause)
	records := []Record{tableRecord(storedmount.BlobOf(table), nil)}
	for _, desc := range parts {
		records = append(records, Record{Key: storedmount.BlobKey(desc.Digest), Blob: storedmount.BlobOf(desc).Descriptor()})
	}
	return Export{Unread: records, build: b}
}

type copiesByName = map[storedmount.Name][]candidate

// importedCopies returns the copies that the export can pass on or build on, the best one first. Where exports can
// merge, other jobs' mounts are left out, so that one cache does not swallow another.
func (e *Export) importedCopies(ctx context.Context, marks map[string][]mark) copiesByName {
	b, imported := e.build, copiesByName{}
	all, job := b.candidates(ctx), b.Job.ID
	written := func(c candidate) int { return c.Writers.Count(marks[c.ID]...) }
	slices.SortStableFunc(all, func(x, y candidate) int { return written(y) - written(x) })
	for _, c := range all {
		c.Targets = union(c.Targets, e.targets[c.ID])
		hasNoStep := e.targets[c.ID] == nil
		if !e.options.wants(c.ID, c.Targets) || hasNoStep && e.CanMerge && c.Job != "" && c.Job != job {
			continue
		} else if hasNoStep && time.Since(c.LastUse()) > e.MaxAge {
			builds.Tell(ctx, fmt.Sprintf("cache mount %s is not passed on from %s: no build has used it within max-age",
				c.Name, c.cache.name))
		} else if err := c.register(ctx); err != nil {
			warn(ctx, []*Build{b}, fmt.Sprintf("cache mount %s is not passed on from %s", c.Name, c.cache.name), err)
		} else {
			imported[c.Name] = append(imported[c.Name], c)
		}
	}
	return imported
}

// saveOpened saves the mounts that the build's steps have opened. It returns the names for which no imported copy is needed.
func (e *Export) saveOpened(ctx context.Context, imported copiesByName, marks map[string][]mark) map[storedmount.Name]bool {
	b, settled := e.build, map[storedmount.Name]bool{}
	ran := func(id string) []mark {
		return slices.DeleteFunc(slices.Clone(marks[id]), func(m mark) bool { return !b.hasRun(m) })
	}
	local, nameless := b.mountsToSave(ctx, func(id string) bool { return e.options.wants(id, e.targets[id]) })
	for _, id := range nameless {
		e.Unstored = append(e.Unstored, ran(id)...)
	}
	for name, m := range local {
		var earlier storedmount.Stored
		for i, c := range imported[name] {
			if i == 0 || c.Listing.Digest == m.notes().Origin {
				earlier = c.Stored
			}
		}
		request := newSaveRequest(m, name, earlier, e.options)
		saved, err := e.save(ctx, request, marks[name.ID])
		// If the mount has outgrown its size limit, drop the imported copy too. Otherwise later builds would always start
		// from that copy, and the mount would never start over from empty.
		isTooLarge, isBlank := errors.Is(err, storedmount.ErrTooLarge), err == nil && name.IsBlank(saved.Files)
		settled[name] = err == nil || isTooLarge
		if isBlank || isTooLarge {
			e.emptied[name] = request.origin
		}
		if isBlank || isTooLarge && request.origin == "" || errors.Is(err, errNoRoomToPack) {
			e.Unstored = append(e.Unstored, ran(name.ID)...)
		}
		switch {
		case isBlank:
			b.reportLosses(ctx, saved)
		case err == nil:
			e.Mounts = append(e.Mounts, Exported{Saved: saved, Ran: ran(name.ID), request: request})
		case !errors.Is(err, errNothingToSave):
			b.warnNotExported(ctx, name, err)
		}
	}
	return settled
}

// save also says whose copy it is. marks are those of the build's steps that have the mount.
func (e *Export) save(ctx context.Context, request saveRequest, marks []mark) (saved storedmount.Saved, err error) {
	b := e.build
	if e.HasFailed {
		err = b.checkAfterFailure(ctx, request.mount)
	}
	if err == nil {
		saved, err = b.save(ctx, request)
	}
	if saved.Writers == nil && !e.HasFailed { // from now on they are known
		saved.Writers = storedmount.Writers{}.With(marks...)
	}
	saved.Writers = saved.Writers.With(slices.DeleteFunc(slices.Clone(marks), func(m mark) bool { return saved.Writers.Count(m) == 0 })...)
	saved.Job, saved.Commands = b.Job.ID, b.commands()[request.name.ID]
	return saved, err
}
