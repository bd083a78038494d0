package locations

// The table holds a location's sessions and secrets only while a build or a layer needs the location.

import (
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
)

// WithCredentials lists the blobs for which the table holds a session or a secret.
func (t *Table) WithCredentials() []digest.Digest {
	return slices.DeleteFunc(t.entries.Keys(), func(blob digest.Digest) bool {
		e, _ := t.entries.Peek(blob)
		return !slices.ContainsFunc(e.Locations, func(l Location) bool { return len(l.Sessions) > 0 || l.holdsSecret() })
	})
}

func (l Location) holdsSecret() bool { return l.Store != nil && l.Store.SavedAttributes == nil }

// Release drops those credentials of a blob that only finished builds needed. It reports whether a layer or a build
// may still read the blob from its locations.
func (t *Table) Release(blob digest.Digest, isStored bool) (isNeeded bool) {
	hasEnded := func(session string) bool { return !t.builds.IsRunning(session) }
	t.update(blob, func(e *Entry) {
		if slices.ContainsFunc(e.Locations, t.isClaimed) {
			e.unclaimed = time.Time{}
		} else if e.unclaimed.IsZero() {
			e.unclaimed = time.Now()
		}
		// A build that overlapped with the one that named the blob may share its cache hit, and may not have
		// mounted the layer yet.
		isNeeded = e.IsDeferred && !isStored || e.unclaimed.IsZero() || t.builds.AnyBeganBefore(e.unclaimed)
		var held []Location
		for _, l := range e.Locations {
			running := slices.DeleteFunc(slices.Clone(l.Sessions), hasEnded)
			switch {
			case len(running) > 0:
				l.Sessions = running
			case l.IsOnClient() || !isNeeded && l.holdsSecret():
				continue
			case isNeeded: // the last session's token may still work
				l.Sessions = l.Sessions[:min(len(l.Sessions), 1)]
			default:
				l.Sessions = nil
			}
			held = append(held, l)
		}
		e.Locations = held
	})
	return isNeeded
}

// UnmarkAllBut undoes MarkDeferred and SetOriginal for every blob that is not in used, and returns those blobs. listed
// is when the caller began to collect used; a blob that a build has named since then is left alone.
func (t *Table) UnmarkAllBut(used map[digest.Digest]bool, listed time.Time) (unmarked []digest.Digest) {
	for _, blob := range t.entries.Keys() {
		if e, _ := t.entries.Peek(blob); used[blob] || !e.isWorthSaving() {
			continue
		}
		t.update(blob, func(e *Entry) {
			if e.Named.Before(listed) {
				e.IsDeferred, e.Original = false, nil
				unmarked = append(unmarked, blob)
			}
		})
	}
	return unmarked
}
