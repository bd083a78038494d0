package builds

import (
	"context"
	"slices"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/origin"
)

// Cache is one that a build has imported.
type Cache interface {
	// IsChunked reports whether it was exported as zstd:chunked.
	IsChunked() bool
	// Location is nil if its layers cannot be lazy.
	Location() *origin.Location
	// Blobs returns all that it lists.
	Blobs() map[digest.Digest]origin.Copy
	// Original returns the blob that a layer had before it was made zstd:chunked, if the cache lists the one and knows of the other.
	// One that the cache had no room for has only a media type.
	Original(ctx context.Context, held ocispec.Descriptor) (origin.Copy, bool)
}

// Import notes a cache.
func (b *Build) Import(cache Cache) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.caches = append(b.caches, cache)
}

func (b *Build) imported() []Cache {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.caches)
}

// Reach makes sure that this build's own client can get a blob: from a cache that it imports, or
// from where the layer was last seen. That is the blob itself, or the one that it is the original of.
func (b *Build) Reach(ctx context.Context, layer digest.Digest, blob ocispec.Descriptor) error {
	var locations []origin.Location
	for _, cache := range b.imported() {
		if location := cache.Location(); location != nil {
			locations = append(locations, *location)
		}
	}
	catalog := b.tracker.Catalog
	return catalog.Reach(ctx, blob.Digest, blob.Size, append(locations, catalog.LocationsFor(layer, []string{b.session})...))
}

// MayBeConverted reports whether a layer may have had another blob before a cache made it zstd:chunked.
func (b *Build) MayBeConverted(desc ocispec.Descriptor) bool {
	catalog := b.tracker.Catalog
	return catalog.IsChunked(desc) || chunked.IsZstd(desc) && (catalog.Original(desc.Digest) != nil || slices.ContainsFunc(b.imported(), Cache.IsChunked))
}

// UnmadeOriginal is a gzip blob that no cache has. An output that wants it compresses the layer.
func UnmadeOriginal(diffID digest.Digest) origin.Copy {
	annotations := map[string]string{labels.LabelUncompressed: diffID.String()}
	return origin.Copy{Descriptor: ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerGzip, Annotations: annotations}}
}

// inPlaceOfGzipLabel is part of the stored state.
const inPlaceOfGzipLabel = "lazylayer.in-place-of-gzip.v1"

// MarkAsInPlaceOfGzip is for a stored blob that stock would have made as gzip. Its layer then has an [UnmadeOriginal].
func MarkAsInPlaceOfGzip(ctx context.Context, store content.Manager, blob digest.Digest) error {
	_, err := store.Update(ctx, content.Info{Digest: blob, Labels: map[string]string{inPlaceOfGzipLabel: "true"}}, "labels."+inPlaceOfGzipLabel)
	return err
}

// Original looks for the blob of a layer that this or an earlier build made. One that the
// caches list may have been collected since: then only its media type is of use.
func (b *Build) Original(ctx context.Context, held ocispec.Descriptor, store content.InfoReaderProvider) (found origin.Copy, isAvailable bool) {
	catalog := b.tracker.Catalog
	use := func(original origin.Copy, probe func() error) bool {
		if found = original; original.Digest == "" {
			return false
		} else if catalog.IsStored(ctx, original.Digest) {
			return true
		} else if b.Check(original.Digest, probe) != nil {
			return false
		}
		b.Use(original)
		return true
	}
	for _, cache := range b.imported() {
		if original, ok := cache.Original(ctx, held); ok && use(original, func() error { return original.Check(ctx) }) {
			return found, true
		}
	}
	stored, _ := store.Info(ctx, held.Digest)
	if found.MediaType == "" && stored.Labels[inPlaceOfGzipLabel] != "" {
		return UnmadeOriginal(manifests.DiffID(held)), false
	}
	if stored.Labels[labels.LabelUncompressed] != "" && !catalog.IsKept(held.Digest) {
		return found, false // its step has run here since, and made the same blob
	}
	if earlier := catalog.Original(held.Digest); found.MediaType == "" && earlier != nil && manifests.DiffID(*earlier) == manifests.DiffID(held) {
		isAvailable = use(catalog.CopyAt(*earlier, nil), func() error { return b.Reach(ctx, held.Digest, *earlier) })
	}
	return found, isAvailable
}

// Originals says, by position, where a chain has other blobs than it would have after a hit on a plain zstd cache.
type Originals struct {
	// Found has an image's own blobs for its layers, and for the build's those that an earlier output made.
	Found map[int]origin.Copy
	// Lost has the media types of those that have gone.
	Lost map[int]string
}

// OriginalsOf asks after all of a chain's at once.
func (b *Build) OriginalsOf(ctx context.Context, held []ocispec.Descriptor, store content.InfoReaderProvider) Originals {
	originals, base := Originals{map[int]origin.Copy{}, map[int]string{}}, b.BaseLayers(held)
	var mu sync.Mutex
	var probes sync.WaitGroup
	for i, desc := range held {
		if !b.MayBeConverted(desc) || base[i].Digest == desc.Digest {
			continue
		}
		probes.Go(func() {
			original, isAvailable := base[i]
			if !isAvailable {
				original, isAvailable = b.Original(ctx, desc, store)
			}
			lostType := original.MediaType
			if !isAvailable && lostType != "" { // an output may have made it again, and provenance must then name that blob too
				original, isAvailable = b.StoredVariant(ctx, desc, store, func(variant ocispec.Descriptor) bool { return variant.MediaType == lostType })
			}
			mu.Lock()
			defer mu.Unlock()
			if isAvailable {
				originals.Found[i] = original
			} else if lostType != "" {
				originals.Lost[i] = lostType
			}
		})
	}
	probes.Wait()
	return originals
}

// StoredVariant returns the first of a layer's other blobs on this machine that matches.
func (b *Build) StoredVariant(ctx context.Context, held ocispec.Descriptor, store content.InfoProvider, matches func(ocispec.Descriptor) bool) (origin.Copy, bool) {
	for _, variant := range compat.Variants(ctx, store, held.Digest) {
		if matches(variant) {
			variant.Annotations[labels.LabelUncompressed] = manifests.DiffID(held).String()
			return b.tracker.Catalog.CopyAt(variant, nil), true
		}
	}
	return origin.Copy{}, false
}
