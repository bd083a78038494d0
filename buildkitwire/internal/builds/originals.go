package builds

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// Cache is a build cache that a build has imported.
type Cache interface {
	// IsChunked reports whether the cache was exported as zstd:chunked.
	IsChunked() bool
	// Location returns nil if the cache's layers cannot be lazy.
	Location() *locations.Location
	// Blobs returns all blobs that the cache lists.
	Blobs() map[digest.Digest]blobs.Copy
	// Original returns the blob that a layer had before it was converted to zstd:chunked. The cache must list held and
	// have a record of its original. The cache need not store it, and may know only its media type.
	Original(ctx context.Context, held ocispec.Descriptor) (blobs.Copy, bool)
	// Starts returns the digests of the starts of some layers' tars, by diff ID.
	Starts() map[digest.Digest]digest.Digest
	// Builds returns the summaries of the builds that the cache holds.
	Builds() []sharedcache.Summary
	// Snapshots is empty unless the backend has read the manifests itself.
	Snapshots() []sharedcache.Snapshot
}

// Import records that the build has imported a cache.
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

// ImportedStarts returns the Starts of all imported caches.
func (b *Build) ImportedStarts() map[digest.Digest]digest.Digest {
	all := map[digest.Digest]digest.Digest{}
	for _, cache := range b.imported() {
		maps.Copy(all, cache.Starts())
	}
	return all
}

// ImportedOriginal reports whether any imported cache stores a layer's original, and whether any describes it.
func (b *Build) ImportedOriginal(ctx context.Context, held ocispec.Descriptor, original digest.Digest) (isStored, isKnown bool) {
	for _, cache := range b.imported() {
		_, isListed := cache.Blobs()[original]
		described, _ := cache.Original(ctx, held)
		isStored, isKnown = isStored || isListed, isKnown || described.Digest == original
	}
	return isStored, isKnown
}

// Reach checks that this build's own client can download blob, either from a cache that the build imports or from the
// last known source of layer. layer is blob's own digest, or the digest of the layer whose original is blob.
func (b *Build) Reach(ctx context.Context, layer digest.Digest, blob ocispec.Descriptor) error {
	var imported []locations.Location
	for _, cache := range b.imported() {
		if location := cache.Location(); location != nil {
			imported = append(imported, *location)
		}
	}
	known := b.locations.Get(layer).LocationsFor([]string{b.Session()})
	return b.blobs.Reach(ctx, blob.Digest, blob.Size, append(imported, known...))
}

// MayBeConverted reports whether a layer may have had another blob before a cache made it zstd:chunked.
func (b *Build) MayBeConverted(desc ocispec.Descriptor) bool {
	fromChunkedCache := b.locations.Get(desc.Digest).Original != nil || slices.ContainsFunc(b.imported(), Cache.IsChunked)
	return b.locations.IsChunked(desc) || chunked.IsZstd(desc) && fromChunkedCache
}

// GzipToRecreate describes a gzip original that no cache stores. An output that needs it must compress the layer.
func GzipToRecreate(diffID digest.Digest) blobs.Copy {
	annotations := map[string]string{labels.LabelUncompressed: diffID.String()}
	return blobs.Copy{Descriptor: ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerGzip, Annotations: annotations}}
}

// stockWouldGzipLabel is part of the stored state. Earlier releases put it on a blob that stock would have written as
// gzip, and its layer then has a [GzipToRecreate].
const stockWouldGzipLabel = "lazylayer.in-place-of-gzip.v1"

// Original looks for the original blob of a layer that this or an earlier build made. An original that a cache lists
// may since have been garbage collected. Only the media type of the result is then useful.
func (b *Build) Original(ctx context.Context, held ocispec.Descriptor, store content.InfoReaderProvider) (
	found blobs.Copy, isAvailable bool,
) {
	// use tries the given place, if there is one, and then the repositories of the build's images.
	use := func(original blobs.Copy, probe func() error) (ok bool) {
		found = original
		if original.Digest == "" || b.blobs.IsStored(ctx, original.Digest) {
			return original.Digest != ""
		}
		if probe == nil || b.Check(original.Digest, probe) != nil {
			if original, ok = b.pushedCopy(ctx, original.Descriptor); !ok {
				return false
			}
		}
		found = original
		b.Use(original)
		return true
	}
	for _, cache := range b.imported() {
		original, ok := cache.Original(ctx, held)
		var probe func() error
		if _, isListed := cache.Blobs()[original.Digest]; isListed {
			probe = func() error { return original.Check(ctx) }
		}
		if ok && use(original, probe) {
			return found, true
		}
	}
	stored, _ := store.Info(ctx, held.Digest)
	if found.MediaType == "" && stored.Labels[stockWouldGzipLabel] != "" {
		return GzipToRecreate(manifests.DiffID(held)), false
	}
	if stored.Labels[labels.LabelUncompressed] != "" && !b.locations.Get(held.Digest).IsDeferred {
		return found, false // the layer's step has since run here and produced the same blob
	}
	earlier := b.locations.Get(held.Digest).Original
	if found.MediaType == "" && earlier != nil && manifests.DiffID(*earlier) == manifests.DiffID(held) {
		isAvailable = use(b.blobs.CopyAt(*earlier, nil), func() error { return b.Reach(ctx, held.Digest, *earlier) })
	}
	return found, isAvailable
}

// Originals lists, by position, the layers of a chain whose blobs would be different after a hit on a plain zstd cache.
type Originals struct {
	// Found holds the image's own blob for a layer of an image, and an earlier output's blob for a layer that the build
	// made.
	Found map[int]blobs.Copy
	// Lost holds the media types of the originals that are no longer available.
	Lost map[int]string
}

// OriginalsOf looks up the originals of all layers in a chain concurrently.
func (b *Build) OriginalsOf(ctx context.Context, held []ocispec.Descriptor, store content.InfoReaderProvider) Originals {
	originals, base := Originals{map[int]blobs.Copy{}, map[int]string{}}, b.BaseLayers(held)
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
			if !isAvailable && lostType != "" { // an output may have recreated it, and provenance must name that blob too
				hasLostType := func(variant ocispec.Descriptor) bool { return variant.MediaType == lostType }
				original, isAvailable = b.StoredVariant(ctx, desc, store, hasLostType)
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

// StoredVariant returns the first blob that matches among a layer's other compressions in the content store.
func (b *Build) StoredVariant(ctx context.Context, held ocispec.Descriptor, store content.InfoProvider,
	matches func(ocispec.Descriptor) bool,
) (blobs.Copy, bool) {
	for _, variant := range compat.Variants(ctx, store, held.Digest) {
		if matches(variant) {
			variant.Annotations[labels.LabelUncompressed] = manifests.DiffID(held).String()
			return b.blobs.CopyAt(variant, nil), true
		}
	}
	return blobs.Copy{}, false
}

// AsInImages is for provenance, which must name the blobs of the image that it describes. It replaces each zstd blob
// that a zstd:chunked image of this build has compressed again, as it must for a cache's blobs with shared frames.
func (b *Build) AsInImages(remotes []*solver.Remote) []*solver.Remote {
	remotes = slices.Clone(remotes)
	for i, remote := range remotes {
		layers := slices.Clone(remote.Descriptors)
		for j, desc := range layers {
			if shipped, ok := b.ForImages.Load(manifests.DiffID(desc)); ok && chunked.IsZstd(desc) {
				layers[j] = shipped
			}
		}
		remotes[i] = &solver.Remote{Descriptors: layers, Provider: remote.Provider}
	}
	return remotes
}
