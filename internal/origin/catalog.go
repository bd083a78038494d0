// Package origin tracks where each blob can be fetched from. Its [Catalog] remembers what builds have said
// about layers, reads ranges of them with the builds' own credentials, and downloads them whole. The
// snapshotter and the commands that run outside a daemon do the same through a [Standalone].
//
// Descriptors come from caches and images, so nothing in the catalog is verified. Readers check every byte
// against a digest.
package origin

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/moby/buildkit/util/flightcontrol"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/profiles"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

const maxBlobs = 1 << 16

// Catalog records the descriptions and locations of blobs, and reads blobs from those locations. It is safe for
// concurrent use.
type Catalog struct {
	profiling sync.Mutex
	client    *ranges.Client
	// hostsOf returns the hosts of a location's repository, with credentials.
	hostsOf func(context.Context, Location) docker.RegistryHosts
	builds  Builds
	table   *layer.Table

	tails     *tails
	files     *files
	waits     waits
	downloads flightcontrol.Group[struct{}]
	remakes   flightcontrol.Group[struct{}]

	mu      sync.Mutex
	store   content.Store // nil in a Standalone
	chunks  Chunks        // nil if no layer is mounted
	entries *simplelru.LRU[digest.Digest, *entry]
	dir     string // where entries are saved; empty if none are saved

	// ReopenStore recreates a Store from its SavedAttributes. Set it before calling Restore.
	ReopenStore func(attributes map[string]string) *Store
}

// Builds tells a Catalog about the running builds. The Catalog may call IsRunning and AnyBeganBefore with its
// lock held.
type Builds interface {
	IsRunning(session string) bool
	AnyBeganBefore(time.Time) bool
	// CopiesOf returns the blobs with the given diff ID in the running builds' images and caches.
	CopiesOf(diffID digest.Digest) []Copy
}

// Description is what a descriptor claims about a layer.
type Description struct {
	layer.Description
	MediaType string
	// PodmanAnnotations is nil unless the descriptor had podman's annotations.
	PodmanAnnotations map[string]string
	// StargzAnnotations holds the stargz annotations that BuildKit keeps.
	StargzAnnotations map[string]string
}

// Descriptor converts the Description back to a descriptor. Only the access profile is lost.
func (d Description) Descriptor() ocispec.Descriptor {
	annotations := maps.Clone(d.PodmanAnnotations)
	if annotations == nil {
		annotations = map[string]string{}
		if d.HasIndex() {
			annotations = chunked.Annotations(d.Index)
		}
		maps.Copy(annotations, d.StargzAnnotations)
	}
	annotations[labels.LabelUncompressed] = d.DiffID.String()
	return ocispec.Descriptor{MediaType: d.MediaType, Digest: d.Blob, Size: d.Index.BlobSize, Annotations: annotations}
}

type entry struct {
	description Description
	locations   []knownLocation // the most recently named first
	named       time.Time
	kept        bool
	original    *ocispec.Descriptor
	saved       string // the text of the entry's file, if it has one

	// unclaimed is when the catalog found that all the builds that had named the blob had ended.
	unclaimed time.Time
	failure   *readFailure
	// hasPartialDownload is set while the store holds the start of the blob.
	hasPartialDownload bool
	// unlike lists the copies from which the blob could not be recreated.
	unlike []digest.Digest
}

// isLazy reports whether the blob's download is deferred past the point where stock would have downloaded it.
func (e entry) isLazy() bool { return e.kept && e.description.HasIndex() }

// NewCatalog returns an empty catalog.
func NewCatalog(registries *Registries, builds Builds, table *layer.Table) *Catalog {
	return newCatalog(registries.client, registries.hostsOf, builds, table)
}

func newCatalog(client *ranges.Client, hostsOf func(context.Context, Location) docker.RegistryHosts, builds Builds, table *layer.Table) *Catalog {
	entries, _ := simplelru.NewLRU[digest.Digest, *entry](maxBlobs, nil) // the size is positive
	return &Catalog{client: client, hostsOf: hostsOf, builds: builds, table: table, entries: entries, tails: newTails(), files: newFiles()}
}

// UseChunks gives the catalog the FUSE server's chunk cache, so that the parts in it are not downloaded again.
func (c *Catalog) UseChunks(chunks Chunks) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.chunks = chunks
}

// UseStore gives the catalog the worker's content store, from which it then reads the blobs that the store has.
// Call it before the first build.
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
	c.save(blob, e)
}

// view returns a copy of what is known about a blob.
func (c *Catalog) view(blob digest.Digest) (entry, content.Store) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e, ok := c.entries.Get(blob); ok {
		copied := *e
		copied.locations = slices.Clone(e.locations)
		return copied, c.store
	}
	return entry{}, c.store
}

// Add records a layer's descriptor, and reports whether FUSE may be able to serve it.
func (c *Catalog) Add(desc ocispec.Descriptor) (described Description, ok bool) {
	described = Description{
		Description: chunked.Describe(desc, manifests.DiffID(desc)), MediaType: desc.MediaType,
		PodmanAnnotations: chunked.PodmanAnnotationsOf(desc),
		StargzAnnotations: chunked.StargzAnnotationsOf(chunked.WithTOCDigest(desc)),
	}
	if !manifests.IsTar(desc) || desc.Size <= 0 || desc.Digest.Validate() != nil || described.DiffID.Validate() != nil {
		return Description{}, false
	}
	c.update(desc.Digest, func(e *entry) {
		if old := e.description; old.Index.TOCDigest == described.Index.TOCDigest {
			described.Index.TailSize = cmp.Or(described.Index.TailSize, old.Index.TailSize)
			described.Profile = fetch.Profile(profiles.Merge(string(old.Profile), string(described.Profile)))
			if described.PodmanAnnotations == nil {
				described.PodmanAnnotations = old.PodmanAnnotations
			}
		}
		e.description = described
	})
	return described, true
}

// ChangeProfile replaces a blob's access profile with the result of change.
func (c *Catalog) ChangeProfile(blob digest.Digest, change func(known string) string) {
	c.profiling.Lock()
	defer c.profiling.Unlock()
	if described, ok := c.Describe(blob); ok {
		changed := fetch.Profile(change(string(described.Profile))) // outside c.mu, which every read takes
		c.update(blob, func(e *entry) { e.description.Profile = changed })
	}
}

// SetTailSize replaces the descriptor's hint for the size of the index with the size found in the blob itself.
func (c *Catalog) SetTailSize(blob digest.Digest, size int64) {
	c.update(blob, func(e *entry) { e.description.Index.TailSize = size })
}

// WithTailSize returns ref with its TailSize, which BuildKit does not store, if the size can be found without a
// request.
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

// IsChunked reports whether a layer is zstd:chunked. After a restart, BuildKit's descriptors of lazy layers may not say so.
func (c *Catalog) IsChunked(desc ocispec.Descriptor) bool {
	e, _ := c.view(desc.Digest)
	return chunked.Is(desc) || chunked.IsZstd(desc) && e.isLazy()
}

// Describe returns the description that Add last recorded for a blob.
func (c *Catalog) Describe(blob digest.Digest) (Description, bool) {
	e, _ := c.view(blob)
	return e.description, e.description.DiffID != ""
}
