package exporter

import (
	"context"
	"maps"
	"sync"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// addOriginals adds the layers' originals to the export. It skips the layers of base images, because each build finds
// those originals in the image itself.
func (e *export) addOriginals(ctx context.Context) {
	build := builds.Exporting(ctx)
	var own []ocispec.Descriptor
	seen := map[digest.Digest]bool{}
	for _, remote := range e.plan.chains() {
		base := build.BaseLayers(remote.Descriptors)
		for i, desc := range remote.Descriptors {
			if _, isBase := base[i]; !isBase && chunked.Is(desc) && !seen[manifests.DiffID(desc)] {
				own, seen[manifests.DiffID(desc)] = append(own, desc), true
			}
		}
	}
	originals := make([]blobs.Copy, len(own))
	var probes sync.WaitGroup
	for i, desc := range own {
		probes.Go(func() { originals[i] = e.originalOf(ctx, build, desc) })
	}
	probes.Wait()
	for _, original := range originals {
		if original.MediaType == "" {
			continue
		}
		// The record stays if the blob is left out, to show that the layer had an original.
		key := backend.OriginalRecord(manifests.DiffID(original.Descriptor))
		e.plan.records = append(e.plan.records, record{part: compressionsPart, key: key})
		if original.Digest != "" {
			original.Annotations = maps.Clone(original.Annotations)
			original.Annotations[chunked.OriginalAnnotation] = "v1"
			blob := e.Downloader.ForExport(oneBlob(original.Descriptor, original))
			e.plan.records = append(e.plan.records, blobRecord(originalsPart, key, blob))
		}
	}
}

// originalOf returns the zero Copy if there is none.
func (e *export) originalOf(ctx context.Context, build *builds.Build, desc ocispec.Descriptor) blobs.Copy {
	store := e.Store
	own, _ := build.Converted.Load(desc.Digest)
	imported, isAvailable := build.Original(ctx, desc, store)
	if isAvailable {
		return imported
	}
	// A variant with the imported media type is a lost original that an output has recreated. Any other variant exists
	// only because an output forced its compression.
	isKept := func(variant ocispec.Descriptor) bool {
		if chunked.IsZstd(variant) && !build.KeepsZstdOriginals.Load() { // zstd:chunked can replace it
			return false
		}
		return backend.CanBeOriginal(variant) && (variant.Digest == own || variant.MediaType == imported.MediaType)
	}
	if variant, ok := build.StoredVariant(ctx, desc, store, isKept); ok {
		return variant
	}
	if imported.Digest == "" { // the import had no room for it, or no output has made it yet
		return imported
	}
	return blobs.Copy{}
}
