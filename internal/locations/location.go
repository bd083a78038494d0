package locations

import (
	"context"
	"io"
	"slices"
	"time"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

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

// IsOnClient reports whether the location is on a client's machine, and so disappears when the client disconnects.
func (l Location) IsOnClient() bool { return l.Store != nil && l.Store.ClientHasGone != nil }

func (l Location) isSameAs(other Location) bool {
	if other.Store == nil {
		return l.Store == nil && l.Repository.Key() == other.Repository.Key()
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

// AddLocation records where a blob is.
func (t *Table) AddLocation(blob digest.Digest, location Location) {
	t.putFirst(blob, location, location.isSameAs)
}

// AddRepositoryByName is like AddLocation, for a caller that does not know whether the repository was imported
// as insecure.
func (t *Table) AddRepositoryByName(blob digest.Digest, name reference.Named, sessions []string) {
	t.putFirst(blob, Location{Repository: Repository{Name: name}, Sessions: sessions}, func(known Location) bool {
		return known.Store == nil && known.Repository.Name.Name() == name.Name() && len(known.mayLogIn(sessions)) == len(sessions)
	})
}

// putFirst moves a blob's first matching location to the front. If none matches, it inserts named at the front.
func (t *Table) putFirst(blob digest.Digest, named Location, matches func(Location) bool) {
	t.update(blob, func(e *Entry) {
		others := slices.Clone(e.Locations)
		if i := slices.IndexFunc(others, matches); i >= 0 { // named.Store stays, because it may have newer credentials
			isNamed := func(id string) bool { return slices.Contains(named.Sessions, id) }
			older := slices.DeleteFunc(slices.Clone(others[i].Sessions), isNamed)
			named.Repository, named.Sessions = others[i].Repository, slices.Concat(named.Sessions, older)
			others = slices.Delete(others, i, i+1)
		}
		e.Locations = t.withoutStale(slices.Insert(others, 0, named))
		e.Named, e.unclaimed = time.Now(), time.Time{}
	})
}

// withoutStale deletes the stores of clients that have gone, and the oldest locations that no running build has named.
func (t *Table) withoutStale(all []Location) []Location {
	unclaimed := 0
	return slices.DeleteFunc(all, func(l Location) bool {
		if l.IsOnClient() {
			return l.Store.ClientHasGone()
		}
		if t.isClaimed(l) { // the running build may have no other location
			return false
		}
		unclaimed++
		return unclaimed > maxUnclaimedLocations
	})
}

func (t *Table) isClaimed(l Location) bool {
	return slices.ContainsFunc(l.Sessions, t.builds.IsRunning)
}
