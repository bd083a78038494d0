// Package blobs remembers what builds have said about layers and where
// to get them, and reads their ranges with the builds' own credentials.
//
// Descriptors come from caches and images, so nothing in the catalog is
// verified. Readers check every byte against a digest.
package blobs

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
)

const (
	maxBlobs             = 1 << 16
	maxOriginsPerBlob    = 3
	maxSessionsPerOrigin = 16
)

// Catalog is safe for concurrent use.
type Catalog struct {
	registries *Registries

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

	stargzAnnotations map[string]string
}

// Layer says how the FUSE server is to read the blob.
func (d Description) Layer(blob digest.Digest) mountserver.Layer {
	if d.Index.TOCDigest == "" {
		return mountserver.Layer{Blob: blob, Index: d.Index, DiffID: d.DiffID}
	}
	return mountserver.Layer{Blob: blob, Index: d.Index, Profile: d.Profile}
}

// tarTypes leaves out layers that are encrypted, or kept outside the registry.
var tarTypes = []string{
	ocispec.MediaTypeImageLayer, ocispec.MediaTypeImageLayerGzip, ocispec.MediaTypeImageLayerZstd,
	images.MediaTypeDockerSchema2Layer, images.MediaTypeDockerSchema2LayerGzip, images.MediaTypeDockerSchema2LayerZstd,
}

type entry struct {
	description Description
	origins     []origin // the most recently named first
}

type origin struct {
	repository Repository
	sessions   []string // the most recent first
	lastServed time.Time
}

// NewCatalog returns an empty catalog.
func NewCatalog(registries *Registries) (*Catalog, error) {
	entries, err := simplelru.NewLRU[digest.Digest, *entry](maxBlobs, nil)
	return &Catalog{registries: registries, entries: entries}, err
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
		return entry{e.description, slices.Clone(e.origins)}, c.store
	}
	return entry{}, c.store
}

// Add records a layer's descriptor, and reports whether FUSE may be able to serve it.
func (c *Catalog) Add(desc ocispec.Descriptor) (described Description, ok bool) {
	described = Description{
		DiffID: digest.Digest(desc.Annotations[labels.LabelUncompressed]), MediaType: desc.MediaType,
		Profile: chunked.ProfileOf(desc), stargzAnnotations: stargzAnnotations(desc),
	}
	if !slices.Contains(tarTypes, desc.MediaType) || len(desc.URLs) > 0 || desc.Size <= 0 || desc.Digest.Validate() != nil || described.DiffID.Validate() != nil {
		return Description{}, false
	}
	described.Index, _ = chunked.RefOf(desc)
	described.Index.BlobSize = desc.Size
	c.update(desc.Digest, func(e *entry) {
		if old := e.description; old.Index.TOCDigest == described.Index.TOCDigest {
			described.Index.TailSize = cmp.Or(described.Index.TailSize, old.Index.TailSize)
			described.Profile = cmp.Or(described.Profile, old.Profile)
		}
		e.description = described
	})
	return described, true
}

// SetTailSize replaces a descriptor's hint by what the blob itself said.
func (c *Catalog) SetTailSize(blob digest.Digest, size int64) {
	c.update(blob, func(e *entry) { e.description.Index.TailSize = size })
}

// Describe returns what Add was last told about a blob.
func (c *Catalog) Describe(blob digest.Digest) (Description, bool) {
	e, _ := c.view(blob)
	return e.description, e.description.DiffID != ""
}

// AddOrigin records that the sessions can fetch a blob from a repository.
func (c *Catalog) AddOrigin(blob digest.Digest, repository Repository, sessions []string) {
	c.update(blob, func(e *entry) {
		e.promote(origin{repository: repository}, sessions, repository.equal)
	})
}

// RenewOrigin is AddOrigin for a caller that knows the repository only by name,
// and not whether it was imported as insecure.
func (c *Catalog) RenewOrigin(blob digest.Digest, repository Repository, sessions []string) {
	c.update(blob, func(e *entry) {
		e.promote(origin{repository: repository}, sessions, func(r Repository) bool { return r.Name.Name() == repository.Name.Name() })
	})
}

// promote puts the first matching origin, or else first, at the front.
func (e *entry) promote(first origin, sessions []string, matches func(Repository) bool) {
	if i := slices.IndexFunc(e.origins, func(o origin) bool { return matches(o.repository) }); i >= 0 {
		first = e.origins[i]
		e.origins = slices.Delete(e.origins, i, i+1)
	}
	older := slices.DeleteFunc(slices.Clone(first.sessions), func(id string) bool { return slices.Contains(sessions, id) })
	first.sessions = slices.Concat(sessions, older)
	first.sessions = first.sessions[:min(len(first.sessions), maxSessionsPerOrigin)]
	e.origins = slices.Insert(e.origins[:min(len(e.origins), maxOriginsPerBlob-1)], 0, first)
}

// JustServed reports whether the repository itself, and no mirror, has sent
// bytes of the blob within the last minute: as good as its answer to a HEAD.
func (c *Catalog) JustServed(blob digest.Digest, repository Repository) bool {
	e, _ := c.view(blob)
	return slices.ContainsFunc(e.origins, func(o origin) bool {
		return repository.equal(o.repository) && time.Since(o.lastServed) < time.Minute
	}) && !c.registries.isMirrored(repository)
}
