package origin

import (
	"context"
	"io"
	"slices"
	"time"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// maxUnclaimedLocations limits how many locations a blob keeps that no running build has named.
const maxUnclaimedLocations = 3

// Location is where a cache's or an image's blobs are: in a Store if that is set, and otherwise in a Repository.
type Location struct {
	Store      *Store
	Repository Repository
	// Sessions lists the sessions that named the location and can log in to the repository, most recent first.
	Sessions []string
}

// Store holds blobs outside a registry. Name identifies the store.
type Store struct {
	Name string
	// Host names the server in messages such as "waiting for …".
	Host string
	// Open makes one attempt. A permanent error must be a [ranges.Refusal] or carry a permanent HTTP status.
	Open Opener
	// ClientHasGone is set only for a store on a client's machine.
	ClientHasGone func() bool
	// SavedAttributes is what is needed to reopen the store after a restart. It holds no secret, and is nil if
	// the store needs a secret.
	SavedAttributes map[string]string
}

// Opener asks a store for a range of a blob.
type Opener func(ctx context.Context, blob ocispec.Descriptor, request ranges.Request) (io.ReadCloser, error)

// OpenerOf returns an Opener for a store that provides a fetch.Source for each blob.
func OpenerOf(source func(blob ocispec.Descriptor) fetch.Source) Opener {
	return func(ctx context.Context, blob ocispec.Descriptor, request ranges.Request) (io.ReadCloser, error) {
		return source(blob).ReadRange(ctx, request.Offset, request.Length)
	}
}

// IsOnClient reports whether the location is on a client's machine, and so disappears when the client disconnects.
func (l Location) IsOnClient() bool { return l.Store != nil && l.Store.ClientHasGone != nil }

func (l Location) isRepository(repository Repository) bool {
	return l.Store == nil && l.Repository.equal(repository)
}

func (l Location) isSameAs(other Location) bool {
	if other.Store == nil {
		return l.isRepository(other.Repository)
	}
	return l.Store != nil && l.Store.Name == other.Store.Name
}

// mayLogIn returns those of the sessions whose credentials may be sent to the location. Nothing authenticates an
// insecure registry, so it gets only the credentials of the sessions that have named it as insecure.
func (l Location) mayLogIn(sessions []string) []string {
	return slices.DeleteFunc(slices.Clone(sessions), func(id string) bool {
		return l.Repository.Insecure && !slices.Contains(l.Sessions, id)
	})
}

type knownLocation struct {
	Location
	lastServed time.Time
}

// AddLocation records where a blob is.
func (c *Catalog) AddLocation(blob digest.Digest, location Location) {
	c.update(blob, func(e *entry) { e.putFirst(location, location.isSameAs, c.builds) })
}

// AddRepositoryByName is like AddLocation, for a caller that does not know whether the repository was imported
// as insecure.
func (c *Catalog) AddRepositoryByName(blob digest.Digest, name reference.Named, sessions []string) {
	c.update(blob, func(e *entry) {
		e.putFirst(Location{Repository: Repository{Name: name}, Sessions: sessions}, func(known Location) bool {
			return known.Store == nil && known.Repository.Name.Name() == name.Name() && len(known.mayLogIn(sessions)) == len(sessions)
		}, c.builds)
	})
}

// putFirst moves the first matching location to the front. If none matches, it inserts named at the front.
func (e *entry) putFirst(named Location, matches func(Location) bool, builds Builds) {
	first := knownLocation{Location: named}
	if i := slices.IndexFunc(e.locations, func(known knownLocation) bool { return matches(known.Location) }); i >= 0 {
		first = e.locations[i]
		e.locations = slices.Delete(e.locations, i, i+1)
	}
	first.Store = named.Store // the new Store may have newer credentials
	older := slices.DeleteFunc(slices.Clone(first.Sessions), func(id string) bool { return slices.Contains(named.Sessions, id) })
	first.Sessions = slices.Concat(named.Sessions, older)
	e.locations, e.named, e.unclaimed = slices.Insert(e.locations, 0, first), time.Now(), time.Time{}

	unclaimed := 0
	e.locations = slices.DeleteFunc(e.locations, func(known knownLocation) bool {
		if known.IsOnClient() {
			return known.Store.ClientHasGone()
		}
		if slices.ContainsFunc(known.Sessions, builds.IsRunning) { // the running build may have no other location
			return false
		}
		unclaimed++
		return unclaimed > maxUnclaimedLocations
	})
}

// LocationsFor returns the known locations of a blob, set up to log in with the given sessions.
func (c *Catalog) LocationsFor(blob digest.Digest, sessions []string) (locations []Location) {
	e, _ := c.view(blob)
	for _, known := range e.locations {
		// Leave out stores on other clients, which could disconnect at any moment.
		if !known.IsOnClient() {
			locations = append(locations, Location{Store: known.Store, Repository: known.Repository, Sessions: known.mayLogIn(sessions)})
		}
	}
	return locations
}

// NamedSince reports whether a build has given a location for the blob since start.
func (c *Catalog) NamedSince(blob digest.Digest, start time.Time) bool {
	e, _ := c.view(blob)
	return e.named.After(start)
}

// noteServed records that a repository has served the blob, and is called for every range. It changes nothing
// that is saved, so it bypasses update.
func (c *Catalog) noteServed(blob digest.Digest, repository Repository) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e, ok := c.entries.Get(blob); ok {
		for i := range e.locations {
			if e.locations[i].isRepository(repository) {
				e.locations[i].lastServed = time.Now()
			}
		}
	}
}

// JustServed reports whether the repository itself, and not a mirror, has served bytes of the blob within the
// last minute. If so, the caller can skip a HEAD request for the blob.
func (c *Catalog) JustServed(blob digest.Digest, repository Repository) bool {
	e, _ := c.view(blob)
	return slices.ContainsFunc(e.locations, func(o knownLocation) bool {
		return o.isRepository(repository) && time.Since(o.lastServed) < time.Minute
	})
}

// IsOnlyOnClients reports whether a blob has known locations and all of them are on clients' machines.
func (c *Catalog) IsOnlyOnClients(blob digest.Digest) bool {
	e, _ := c.view(blob)
	return len(e.locations) > 0 && !slices.ContainsFunc(e.locations, func(known knownLocation) bool { return !known.IsOnClient() })
}
