package cachemounts

// Two copies of a mount cannot be merged, because only its tool knows which files go together. So if two builds fill a
// mount at the same time, the cache keeps both copies. A copy goes when one that was made from it arrives.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// maxCopies is how many copies of one mount a cache holds.
const maxCopies = 16

// ReadTable returns the mounts of the cache that an export adds to. A damaged table has none.
func (b *Build) ReadTable(ctx context.Context, table ocispec.Descriptor, location locations.Location) ([]storedmount.Stored, error) {
	for _, cache := range b.importedCaches() {
		if cache.table.Digest == table.Digest {
			return slices.Clone(cache.mounts()), cache.failure()
		}
	}
	b.register(table, location)
	held, err := storedmount.FetchTable(ctx, storedmount.BlobOf(table), b.manager.Blobs.Source)
	if err != nil && storedmount.IsDamage(err) {
		warn(ctx, []*Build{b}, "the cache mounts that the cache had are dropped", err)
		return nil, nil
	}
	return held, err
}

// Merged returns the export with those of the cache's mounts that stay, within the limits on size and count.
func (e Export) Merged(held []storedmount.Stored) Export {
	// A failed build must not treat a held copy as its own, since it may have to leave its own out.
	own := slices.DeleteFunc(slices.Clone(e.Mounts), func(m Exported) bool {
		return m.passedOnFrom != "" && slices.ContainsFunc(held, func(other storedmount.Stored) bool {
			return other.Listing != m.Listing && other.Covers(m.Stored) || other.Listing == m.Listing && e.HasFailed
		})
	})
	// Running a step again cannot help if its mount has no room even without other builds' mounts.
	e.Mounts = slices.Clone(own)
	e.Unstored = slices.Concat(e.Unstored, e.fit())
	for _, stored := range held {
		isReplaced := slices.ContainsFunc(own, func(m Exported) bool { return e.replaces(m, stored) })
		if !e.removes(stored) && (!isReplaced || e.HasFailed) {
			e.Mounts = append(e.Mounts, Exported{Saved: storedmount.Saved{Stored: stored}, IsHeld: true, IsSpare: isReplaced})
		}
	}
	e.fit()
	return e
}

func (e Export) replaces(own Exported, held storedmount.Stored) bool {
	if own.Name != held.Name || own.passedOnFrom != "" {
		return own.Name == held.Name && own.Listing == held.Listing
	}
	// A job that never restores its mounts would otherwise add a copy with each build.
	b := e.build
	neverRestores := len(b.Request.GetCache().GetImports()) == 0 || b.refusesMounts
	isSameJob := !e.HasFailed && neverRestores && held.Job == own.Job && held.Used.Before(b.Start)
	return own.Listing == held.Listing || own.request.origin == held.Listing.Digest || own.Covers(held) || isSameJob
}

// removes reports whether a copy goes although nothing takes its place.
func (e Export) removes(held storedmount.Stored) bool {
	b := e.build
	if cause := b.failureOf(held); cause != nil && storedmount.IsDamage(cause) {
		return true
	}
	isExcluded := e.options != nil && e.options.exclude.match(held.ID, union(held.Targets, e.targets[held.ID]))
	return !e.HasFailed && (isExcluded || b.isRetired(held.ID) || e.emptied[held.Name] == held.Listing.Digest)
}

// fit leaves out the least recently used mounts, and returns the marks of the steps that have run with those. The copies
// of a mount share most of their blobs, so only the largest counts towards the size.
func (e *Export) fit() (unstored []mark) {
	rank := func(m Exported) int {
		if e.HasFailed && !m.IsHeld { // it must not take their room
			return 1
		}
		return 0
	}
	slices.SortFunc(e.Mounts, func(a, b Exported) int {
		return cmp.Or(rank(a)-rank(b), b.Used.Compare(a.Used), strings.Compare(a.String(), b.String()),
			cmp.Compare(a.Listing.Digest, b.Listing.Digest))
	})
	var total int64
	var count int
	copies, largest := map[storedmount.Name]int{}, map[storedmount.Name]int64{}
	e.Mounts = slices.DeleteFunc(e.Mounts, func(mount Exported) bool {
		var cause error
		added, isLimited := max(mount.Size-largest[mount.Name], 0), e.options != nil && (!e.HasFailed || !mount.IsHeld)
		switch {
		case added > 0 && isLimited && total+added > e.options.maxSize:
			cause = fmt.Errorf("more recently used mounts leave no room for it within %s=%s", maxSizeAttribute, size(e.options.maxSize))
		case count == storedmount.MaxMounts:
			cause = fmt.Errorf("a cache holds only the %d mounts that were used most recently", storedmount.MaxMounts)
		case copies[mount.Name] == maxCopies:
			cause = fmt.Errorf("a cache holds only the %d copies of a mount that were used most recently", maxCopies)
		default:
			total, count = total+added, count+1
			copies[mount.Name]++
			largest[mount.Name] += added
			return false
		}
		e.unfitting, unstored = append(e.unfitting, loss{mount.Name, cause}), append(unstored, mount.Ran...)
		return true
	})
	return unstored
}

type loss struct {
	name  storedmount.Name
	cause error
}
