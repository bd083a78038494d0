package importer

import (
	"context"
	"slices"
	"sync"

	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// importedCache implements builds.Cache.
type importedCache struct {
	parts     []compat.ImportedPart
	reader    *blobs.Reader
	location  *locations.Location
	blobs     func() map[digest.Digest]blobs.Copy
	notes     backend.Notes
	builds    []sharedcache.Summary
	snapshots []sharedcache.Snapshot
}

func importedFrom(ctx context.Context, records solver.CacheManager, reader *blobs.Reader, at *locations.Location) importedCache {
	c := importedCache{parts: compat.PartsOf(records), reader: reader, location: at}
	c.blobs = sync.OnceValue(func() map[digest.Digest]blobs.Copy { return c.listBlobs(ctx) })
	var notes []string
	for _, part := range c.parts {
		notes = append(notes, part.SelectorsFrom(backend.NotesKey)...)
		for _, text := range part.SelectorsFrom(sharedcache.AnchorKey) {
			c.builds = append(c.builds, sharedcache.ParseSummary(text))
		}
	}
	c.notes = backend.ParseNotes(notes)
	return c
}

func (c importedCache) Builds() []sharedcache.Summary { return c.builds }

func (c importedCache) Snapshots() []sharedcache.Snapshot { return c.snapshots }

func (c importedCache) Starts() map[digest.Digest]digest.Digest { return c.notes.Starts }

func (c importedCache) Blobs() map[digest.Digest]blobs.Copy { return c.blobs() }

// copiesOf returns a chain's blobs, with this cache as their source.
func (c importedCache) copiesOf(remote *solver.Remote) (copies []blobs.Copy) {
	location := c.locationOf(remote)
	for _, desc := range remote.Descriptors {
		copies = append(copies, c.reader.CopyAt(desc, location))
	}
	return copies
}

func (c importedCache) locationOf(remote *solver.Remote) *locations.Location {
	if c.location != nil {
		return c.location
	}
	return locations.OfProvider(remote.Provider, "the imported cache")
}

func (c importedCache) Location() *locations.Location { return c.location }

func (c importedCache) isOnClient() bool { return c.location != nil && c.location.IsOnClient() }

func (c importedCache) IsChunked() bool {
	return slices.ContainsFunc(c.parts, func(part compat.ImportedPart) bool {
		return part.Keys.Exists(backend.ChunkedRecord.String())
	})
}

func (c importedCache) Original(ctx context.Context, held ocispec.Descriptor) (blobs.Copy, bool) {
	diffID := manifests.DiffID(held)
	if indexed, original := c.indexedCopy(ctx, diffID); indexed != nil && c.blobs()[held.Digest].Digest != "" {
		return original, true
	}
	key := backend.OriginalRecord(diffID).String()
	for _, part := range c.parts {
		if !part.Keys.Exists(key) || c.blobs()[held.Digest].Digest == "" {
			continue
		}
		remotes := remotesOf(ctx, part, key)
		if noted, ok := c.notes.Originals[diffID]; ok && len(remotes) == 0 {
			return c.reader.CopyAt(noted, nil), true
		} else if len(remotes) == 0 {
			return builds.GzipToRecreate(diffID), true
		}
		for _, remote := range remotes {
			layers := remote.Descriptors
			if len(layers) == 1 && backend.CanBeOriginal(layers[0]) && manifests.DiffID(layers[0]) == diffID {
				return c.copiesOf(remote)[0], true
			}
		}
	}
	return blobs.Copy{}, false
}

func (c importedCache) listBlobs(ctx context.Context) map[digest.Digest]blobs.Copy {
	all := map[digest.Digest]blobs.Copy{}
	for _, remote := range c.chains(ctx) {
		for _, listed := range c.copiesOf(remote) {
			all[listed.Digest] = listed
		}
	}
	return all
}

// chains returns the result of each of the cache's records.
func (c importedCache) chains(ctx context.Context) (all []*solver.Remote) {
	for _, part := range c.parts {
		_ = part.Keys.Walk(func(key string) error { // only the callback can return an error
			all = append(all, remotesOf(ctx, part, key)...)
			return nil
		})
	}
	return all
}

func remotesOf(ctx context.Context, part compat.ImportedPart, key string) (all []*solver.Remote) {
	_ = part.Keys.WalkResults(key, func(result solver.CacheResult) error { // treat an error as no results
		remotes, err := part.Results.LoadRemotes(ctx, result, nil, nil)
		all = append(all, remotes...)
		return err
	})
	return all
}
