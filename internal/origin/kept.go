package origin

import (
	"context"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// Keep records that stock BuildKit would have downloaded a blob by now. The blob's layer, and everything built
// on it, then remain cache hits for later builds, even after a restart.
func (c *Catalog) Keep(blob digest.Digest) {
	c.update(blob, func(e *entry) { e.kept = e.description.DiffID != "" })
}

// IsKept reports whether Keep was called for the blob.
func (c *Catalog) IsKept(blob digest.Digest) bool {
	e, _ := c.view(blob)
	return e.kept
}

// UnstoredLayers returns the kept layers of ref whose blobs are not stored yet, and so still depend on their sources.
func (c *Catalog) UnstoredLayers(ctx context.Context, ref cache.ImmutableRef) (layers []Description) {
	if ref == nil {
		return nil
	}
	chain := ref.LayerChain()
	defer chain.Release(context.WithoutCancel(ctx)) //nolint:errcheck // only clones
	for _, record := range chain {
		blob := compat.BlobOf(record)
		if e, _ := c.view(blob); e.kept && !c.IsStored(ctx, blob) {
			layers = append(layers, e.description)
		}
	}
	return layers
}

// SetOriginal records the blob that a zstd:chunked blob was converted from, according to its latest import.
// original may be nil.
func (c *Catalog) SetOriginal(blob digest.Digest, original *ocispec.Descriptor) {
	c.update(blob, func(e *entry) { e.original, e.named = original, time.Now() })
}

// Original returns the descriptor that SetOriginal last recorded for the blob.
func (c *Catalog) Original(blob digest.Digest) *ocispec.Descriptor {
	e, _ := c.view(blob)
	return e.original
}

// IsLazy reports whether a blob is kept and has an index. All downloads of such a blob go through the catalog.
func (c *Catalog) IsLazy(blob digest.Digest) bool {
	e, _ := c.view(blob)
	return e.isLazy()
}

// Handler returns a handler that lets BuildKit open a lazy record and get the record's blob from the catalog.
func (c *Catalog) Handler(described Description) *cache.DescHandler {
	var reference string // if set, BuildKit's hints include the sessions of all builds that share a step
	if e, _ := c.view(described.Blob); len(e.locations) > 0 && e.locations[0].Store == nil {
		reference = e.locations[0].Repository.Name.String()
	}
	return &cache.DescHandler{
		Provider:       func(session.Group) content.Provider { return c },
		Annotations:    described.StargzAnnotations,
		SnapshotLabels: compat.HintLabels(reference, described.Blob, described.Index.TOCDigest),
	}
}
