// Package locations remembers what builds have said about each blob: what it holds, and where it can be fetched.
// Package blobs does the fetching.
//
// Descriptors come from caches and images, so nothing here is verified. Readers check every byte against a digest.
package locations

import (
	"cmp"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

const maxBlobs = 1 << 16

// Table holds an Entry for each blob. It is safe for concurrent use.
type Table struct {
	builds  Builds
	entries *lru.Cache[digest.Digest, Entry] // an entry is replaced and never changed, so a read waits for no update

	updating sync.Mutex
	dir      string // where entries are saved; empty if none are saved
}

// Builds is the list of running builds.
type Builds interface {
	IsRunning(session string) bool
	AnyBeganBefore(time.Time) bool
}

// NoBuilds is the list of running builds outside a daemon.
var NoBuilds Builds = noBuilds{}

type noBuilds struct{}

func (noBuilds) IsRunning(string) bool         { return false }
func (noBuilds) AnyBeganBefore(time.Time) bool { return false }

// NewTable returns an empty table that saves nothing. See [OpenTable].
func NewTable(builds Builds) *Table {
	entries, _ := lru.New[digest.Digest, Entry](maxBlobs) // the size is positive
	return &Table{builds: builds, entries: entries}
}

// Get returns what is known about a blob. The caller must not change the entry's slices and maps.
func (t *Table) Get(blob digest.Digest) Entry {
	e, _ := t.entries.Get(blob)
	return e
}

// Describe returns the description that Add last recorded for a blob.
func (t *Table) Describe(blob digest.Digest) (Description, bool) {
	described := t.Get(blob).Description
	return described, described.DiffID != ""
}

// IsChunked reports whether a layer is zstd:chunked. After a restart, BuildKit's descriptors of lazy layers may not say so.
func (t *Table) IsChunked(desc ocispec.Descriptor) bool {
	return chunked.Is(desc) || chunked.IsZstd(desc) && t.Get(desc.Digest).IsLazy()
}

// update replaces a blob's entry with a changed copy.
func (t *Table) update(blob digest.Digest, change func(*Entry)) {
	t.updating.Lock()
	defer t.updating.Unlock()
	e := t.Get(blob)
	change(&e)
	t.save(blob, &e)
	t.entries.Add(blob, e)
}

// Add records a layer's descriptor, and reports whether FUSE may be able to serve it.
func (t *Table) Add(desc ocispec.Descriptor) (described Description, ok bool) {
	described = Description{
		Description: chunked.Describe(desc, manifests.DiffID(desc)), MediaType: desc.MediaType,
		PodmanAnnotations: chunked.PodmanAnnotationsOf(desc),
		StargzAnnotations: chunked.StargzAnnotationsOf(chunked.WithTOCDigest(desc)),
	}
	if !manifests.IsTar(desc) || desc.Size <= 0 || desc.Digest.Validate() != nil || described.DiffID.Validate() != nil {
		return Description{}, false
	}
	t.update(desc.Digest, func(e *Entry) {
		if e.Index.TOCDigest == described.Index.TOCDigest {
			described.Index.TailSize = cmp.Or(described.Index.TailSize, e.Index.TailSize)
			described.Profile = profiles.Merge(e.Profile, described.Profile)
			if described.PodmanAnnotations == nil {
				described.PodmanAnnotations = e.PodmanAnnotations
			}
		}
		e.Description = described
	})
	return described, true
}

// SetSizeAndType is for a blob that need not be a layer. A zero size or an empty type does not overwrite a known one.
func (t *Table) SetSizeAndType(desc ocispec.Descriptor) {
	t.update(desc.Digest, func(e *Entry) {
		e.MediaType, e.Index.BlobSize = cmp.Or(desc.MediaType, e.MediaType), cmp.Or(desc.Size, e.Index.BlobSize)
	})
}

// Learn adds one run of a step to a layer's access profile, as [profiles.Learn] does.
func (t *Table) Learn(blob digest.Digest, command profiles.Command, seen []byte) {
	if _, ok := t.Describe(blob); ok {
		t.update(blob, func(e *Entry) { e.Profile = profiles.Learn(e.Profile, command, seen, time.Now()) })
	}
}

// SetTailSize replaces the descriptor's hint for the size of the index with the size found in the blob itself.
func (t *Table) SetTailSize(blob digest.Digest, size int64) {
	t.update(blob, func(e *Entry) { e.Index.TailSize = size })
}

// MarkDeferred records that stock BuildKit would have downloaded a blob by now. The blob's layer, and everything
// built on it, then remain cache hits for later builds, even after a restart.
func (t *Table) MarkDeferred(blob digest.Digest) {
	t.update(blob, func(e *Entry) { e.IsDeferred = e.DiffID != "" })
}

// SetOriginal sets an entry's Original, which may be nil.
func (t *Table) SetOriginal(blob digest.Digest, original *ocispec.Descriptor) {
	t.update(blob, func(e *Entry) { e.Original, e.Named = original, time.Now() })
}
