package origin

// The catalog holds a source's sessions, secrets and signed URLs only while a build or a layer needs the source.

import (
	"context"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
)

// Release drops the credentials and data that only finished builds needed. Call it after each build.
func (c *Catalog) Release(ctx context.Context) {
	c.mu.Lock()
	blobs := slices.DeleteFunc(c.entries.Keys(), func(blob digest.Digest) bool {
		e, _ := c.entries.Peek(blob)
		return !slices.ContainsFunc(e.locations, knownLocation.hasCredentials)
	})
	c.mu.Unlock()
	for _, blob := range blobs {
		c.release(blob, c.IsKept(blob) && !c.IsStored(ctx, blob))
	}
}

func (l knownLocation) hasCredentials() bool {
	return len(l.Sessions) > 0 || l.Store != nil && l.Store.SavedAttributes == nil
}

func (c *Catalog) noteStored(blob digest.Digest) {
	c.update(blob, func(e *entry) { e.hasPartialDownload, e.failure = false, nil })
	c.files.Remove(blob)
	c.tails.remove(blob)
	c.release(blob, false)
}

func (c *Catalog) release(blob digest.Digest, layerNeedsIt bool) {
	var isNeeded bool
	c.update(blob, func(e *entry) {
		if slices.ContainsFunc(e.locations, func(l knownLocation) bool { return slices.ContainsFunc(l.Sessions, c.builds.IsRunning) }) {
			e.unclaimed = time.Time{}
		} else if e.unclaimed.IsZero() {
			e.unclaimed = time.Now()
		}
		// A build that overlapped with the one that named the blob may share its cache hit, and may not have
		// mounted the layer yet.
		isNeeded = layerNeedsIt || e.unclaimed.IsZero() || c.builds.AnyBeganBefore(e.unclaimed)
		var held []knownLocation
		for _, l := range e.locations {
			running := slices.DeleteFunc(slices.Clone(l.Sessions), func(id string) bool { return !c.builds.IsRunning(id) })
			switch {
			case len(running) > 0:
				l.Sessions = running
			case l.IsOnClient() || !isNeeded && l.Store != nil && l.Store.SavedAttributes == nil:
				continue
			case isNeeded: // the last session's token may still work
				l.Sessions = l.Sessions[:min(len(l.Sessions), 1)]
			default:
				l.Sessions = nil
			}
			held = append(held, l)
		}
		e.locations = held
	})
	if !isNeeded {
		c.client.Forget(blob)
		c.tails.remove(blob)
		c.files.Remove(blob)
	}
}

// KeepOnly undoes Keep and SetOriginal for every blob that is not in blobs. listed is when the caller began to
// collect blobs; a blob that a build has named since then is left alone.
func (c *Catalog) KeepOnly(ctx context.Context, blobs map[digest.Digest]bool, listed time.Time) {
	var partial []string
	c.mu.Lock()
	for _, blob := range c.entries.Keys() {
		if e, _ := c.entries.Peek(blob); !blobs[blob] && e.named.Before(listed) {
			if e.hasPartialDownload {
				partial = append(partial, e.ingestRef(blob))
			}
			e.kept, e.original, e.hasPartialDownload = false, nil, false
			c.save(blob, e)
		}
	}
	store := c.store
	c.mu.Unlock()
	for _, ref := range partial {
		_ = store.Abort(ctx, ref) // if this fails, the next start removes the partial download
	}
	c.Release(ctx)
}
