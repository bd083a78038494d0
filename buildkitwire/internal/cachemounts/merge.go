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
	e.Mounts = slices.DeleteFunc(slices.Clone(e.Mounts), func(own Exported) bool {
		return own.passedOnFrom != "" && slices.ContainsFunc(held, func(other storedmount.Stored) bool {
			return other.Listing != own.Listing && other.Covers(own.Stored)
		})
	})
	own := e.Mounts
	for _, stored := range held {
		if !e.removes(stored, own) {
			e.Mounts = append(e.Mounts, Exported{Saved: storedmount.Saved{Stored: stored}, IsHeld: true})
		}
	}
	e.fit()
	return e
}

func (e Export) removes(held storedmount.Stored, own []Exported) bool {
	b := e.build
	isReplacedBy := func(m Exported) bool {
		if m.Name != held.Name || m.passedOnFrom != "" {
			return m.Name == held.Name && m.Listing == held.Listing
		}
		// A job that imports nothing would otherwise add a copy with each build.
		isSameJob := !e.HasFailed && !b.importsMounts() && held.Job == m.Job && held.Used.Before(b.Start)
		return m.Listing == held.Listing || m.request.origin == held.Listing.Digest || m.Covers(held) || isSameJob
	}
	if cause := b.failureOf(held); cause != nil && storedmount.IsDamage(cause) || slices.ContainsFunc(own, isReplacedBy) {
		return true
	}
	isExcluded := e.options != nil && e.options.exclude.match(held.ID, union(held.Targets, e.targets[held.ID]))
	return !e.HasFailed && (isExcluded || b.isRetired(held.ID) || e.emptied[held.Name] == held.Listing.Digest)
}

// fit leaves out the least recently used mounts. The copies of a mount share most of their blobs, so only one counts
// towards the size.
func (e *Export) fit() {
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
	copies := map[storedmount.Name]int{}
	e.Mounts = slices.DeleteFunc(e.Mounts, func(mount Exported) bool {
		var cause error
		isFirst, isLimited := copies[mount.Name] == 0, e.options != nil && (!e.HasFailed || !mount.IsHeld)
		switch {
		case isFirst && isLimited && total+mount.Size > e.options.maxSize:
			cause = fmt.Errorf("more recently used mounts leave no room for it within %s=%s", maxSizeAttribute, size(e.options.maxSize))
		case count == storedmount.MaxMounts:
			cause = fmt.Errorf("a cache holds only the %d mounts that were used most recently", storedmount.MaxMounts)
		case copies[mount.Name] == maxCopies:
			cause = fmt.Errorf("a cache holds only the %d copies of a mount that were used most recently", maxCopies)
		case isFirst:
			total += mount.Size
		}
		if cause == nil {
			count, copies[mount.Name] = count+1, copies[mount.Name]+1
			return false
		}
		e.unfitting, e.Unstored = append(e.unfitting, loss{mount.Name, cause}), slices.Concat(e.Unstored, mount.Ran)
		return true
	})
}

type loss struct {
	name  storedmount.Name
	cause error
}
