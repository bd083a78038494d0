// Package blobs remembers what builds have said about layers and where
// to get them, and reads their ranges with the builds' own credentials.
//
// Descriptors come from caches and images, so nothing in the catalog is
// verified. Readers check every byte against a digest.
package blobs

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/moby/buildkit/util/flightcontrol"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/manifests"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
)

const (
	maxBlobs             = 1 << 16
	maxOriginsPerBlob    = 3
	maxSessionsPerOrigin = 16
)

// Catalog is safe for concurrent use.
type Catalog struct {
	registries *Registries
	ledger     *ledger.Ledger
	downloads  flightcontrol.Group[struct{}]

	mu      sync.Mutex
	store   content.Store
	entries *simplelru.LRU[digest.Digest, *entry]
}

// Description is what a descriptor claims about a layer.
type Description struct {
	// Index has only its BlobSize if the layer announces none.
	Index     index.Ref
	DiffID    digest.Digest
	MediaType string
	Profile   fetch.Profile
	// PodmanAnnotations are nil unless it came with them.
	PodmanAnnotations map[string]string
	// StargzAnnotations are those that BuildKit keeps.
	StargzAnnotations map[string]string
}

// Layer says how the FUSE server is to read the blob.
func (d Description) Layer(blob digest.Digest) mountserver.Layer {
	if d.Index.TOCDigest == "" {
		return d.Streamed(blob)
	}
	return mountserver.Layer{Blob: blob, Index: d.Index, Profile: d.Profile}
}

// Streamed is how it reads the blob without an index.
func (d Description) Streamed(blob digest.Digest) mountserver.Layer {
	return mountserver.Layer{Blob: blob, Index: index.Ref{BlobSize: d.Index.BlobSize}, DiffID: d.DiffID}
}

// Place holds blobs outside a registry. Its name tells it from others.
type Place struct {
	Name   string
	Source func(blob digest.Digest) fetch.Source
}

type entry struct {
	description Description
	origins     []origin // the most recently named first
	named       time.Time
}

// origin is a place, or else a repository.
type origin struct {
	place      Place
	repository Repository
	sessions   []string // the most recent first
	lastServed time.Time
}

func (o origin) isRepository(repository Repository) bool {
	return o.place.Source == nil && o.repository.equal(repository)
}

// NewCatalog returns an empty catalog.
func NewCatalog(registries *Registries, account *ledger.Ledger) (*Catalog, error) {
	entries, err := simplelru.NewLRU[digest.Digest, *entry](maxBlobs, nil)
	return &Catalog{registries: registries, ledger: account, entries: entries}, err
}

// UseStore names the worker's store, before the first build. Blobs that it has are read from there.
func (c *Catalog) UseStore(store content.Store) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.store = store
}

// update calls change, under the lock, on the blob's entry.
func (c *Catalog) update(blob digest.Digest, change func(*entry)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e, ok := c.entries.Get(blob)
	if !ok {
		e = &entry{}
		c.entries.Add(blob, e)
	}
	change(e)
}

// view returns a copy of what is known about a blob.
func (c *Catalog) view(blob digest.Digest) (entry, content.Store) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e, ok := c.entries.Get(blob); ok {
		return entry{e.description, slices.Clone(e.origins), e.named}, c.store
	}
	return entry{}, c.store
}

// Add records a layer's descriptor, and reports whether FUSE may be able to serve it.
func (c *Catalog) Add(desc ocispec.Descriptor) (described Description, ok bool) {
	described = Description{
		DiffID: manifests.DiffID(desc), MediaType: desc.MediaType,
		Profile: chunked.ProfileOf(desc), PodmanAnnotations: chunked.PodmanAnnotationsOf(desc),
		StargzAnnotations: chunked.StargzAnnotationsOf(chunked.WithTOCDigest(desc)),
	}
	if !manifests.IsTar(desc) || desc.Size <= 0 || desc.Digest.Validate() != nil || described.DiffID.Validate() != nil {
		return Description{}, false
	}
	described.Index, _ = chunked.RefOf(desc)
	described.Index.BlobSize = desc.Size
	c.update(desc.Digest, func(e *entry) {
		if old := e.description; old.Index.TOCDigest == described.Index.TOCDigest {
			described.Index.TailSize = cmp.Or(described.Index.TailSize, old.Index.TailSize)
			described.Profile = cmp.Or(described.Profile, old.Profile)
			if described.PodmanAnnotations == nil {
				described.PodmanAnnotations = old.PodmanAnnotations
			}
		}
		e.description = described
	})
	return described, true
}

// SetTailSize replaces a descriptor's hint by what the blob itself said.
func (c *Catalog) SetTailSize(blob digest.Digest, size int64) {
	c.update(blob, func(e *entry) { e.description.Index.TailSize = size })
}

// WithTailSize puts back what BuildKit does not store of a blob's index, if that costs no request.
func (c *Catalog) WithTailSize(ctx context.Context, blob digest.Digest, ref index.Ref) index.Ref {
	known, store := c.view(blob)
	if size := known.description.Index.TailSize; size > 0 {
		ref.TailSize = size
	} else if stored, err := store.ReaderAt(ctx, ocispec.Descriptor{Digest: blob}); err == nil {
		defer stored.Close()
		if claimed, err := index.Describe(stored, ref.BlobSize); err == nil {
			ref.TailSize = claimed.TailSize
		}
	}
	return ref
}

// Describe returns what Add was last told about a blob.
func (c *Catalog) Describe(blob digest.Digest) (Description, bool) {
	e, _ := c.view(blob)
	return e.description, e.description.DiffID != ""
}

// AddOrigin records that the sessions can fetch a blob from a repository.
func (c *Catalog) AddOrigin(blob digest.Digest, repository Repository, sessions []string) {
	c.update(blob, func(e *entry) {
		e.promote(origin{repository: repository}, sessions, func(o origin) bool { return o.isRepository(repository) })
	})
}

// AddPlace records that a blob is in a place.
func (c *Catalog) AddPlace(blob digest.Digest, place Place) {
	c.update(blob, func(e *entry) {
		e.promote(origin{}, nil, func(o origin) bool { return o.place.Name == place.Name })
		e.origins[0].place = place // it may have newer credentials
	})
}

// RenewOrigin is AddOrigin for a caller that knows the repository only by name,
// and not whether it was imported as insecure.
func (c *Catalog) RenewOrigin(blob digest.Digest, repository Repository, sessions []string) {
	c.update(blob, func(e *entry) {
		e.promote(origin{repository: repository}, sessions, func(o origin) bool {
			return o.place.Source == nil && o.repository.Name.Name() == repository.Name.Name()
		})
	})
}

// promote puts the first matching origin, or else first, at the front.
func (e *entry) promote(first origin, sessions []string, matches func(origin) bool) {
	if i := slices.IndexFunc(e.origins, matches); i >= 0 {
		first = e.origins[i]
		e.origins = slices.Delete(e.origins, i, i+1)
	}
	older := slices.DeleteFunc(slices.Clone(first.sessions), func(id string) bool { return slices.Contains(sessions, id) })
	first.sessions = slices.Concat(sessions, older)
	first.sessions = first.sessions[:min(len(first.sessions), maxSessionsPerOrigin)]
	e.origins, e.named = slices.Insert(e.origins[:min(len(e.origins), maxOriginsPerBlob-1)], 0, first), time.Now()
}

// NamedSince reports whether a build has said where the blob is, since start.
func (c *Catalog) NamedSince(blob digest.Digest, start time.Time) bool {
	e, _ := c.view(blob)
	return e.named.After(start)
}

// JustServed reports whether the repository itself, and no mirror, has sent
// bytes of the blob within the last minute: as good as its answer to a HEAD.
func (c *Catalog) JustServed(blob digest.Digest, repository Repository) bool {
	e, _ := c.view(blob)
	return slices.ContainsFunc(e.origins, func(o origin) bool {
		return o.isRepository(repository) && time.Since(o.lastServed) < time.Minute
	}) && !c.registries.isMirrored(repository)
}
