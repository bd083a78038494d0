package exporter

import (
	"context"
	"maps"
	"sync"

	"github.com/moby/buildkit/util/compression"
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
	originals, isStored := make([]blobs.Copy, len(own)), make([]bool, len(own))
	var probes sync.WaitGroup
	for i, desc := range own {
		probes.Go(func() {
			var isAvailable bool
			originals[i], isAvailable = e.originalOf(ctx, build, desc)
			isStored[i] = isAvailable && mustStore(ctx, build, desc, originals[i].Descriptor)
		})
	}
	probes.Wait()
	for i, original := range originals {
		if original.MediaType != "" {
			e.addOriginal(original, isStored[i])
		}
	}
}

func (e *export) addOriginal(original blobs.Copy, isStored bool) {
	// The record stays if the blob is left out, to show that the layer had an original.
	key := backend.OriginalRecord(manifests.DiffID(original.Descriptor))
	e.plan.records = append(e.plan.records, record{part: compressionsPart, key: key})
	if isStored {
		original.Annotations = maps.Clone(original.Annotations)
		original.Annotations[chunked.OriginalAnnotation] = "v1"
		blob := e.Downloader.ForExport(oneBlob(original.Descriptor, original))
		e.plan.records = append(e.plan.records, blobRecord(originalsPart, key, blob))
	} else if original.Digest != "" && canBeNoted(original.Descriptor) {
		e.plan.addNote(compressionsPart, backend.OriginalNote(original.Descriptor))
	}
}

// canBeNoted is false for eStargz and for a plain tar, which an output that asks for another compression would not make again.
func canBeNoted(original ocispec.Descriptor) bool {
	_, hasIndex := chunked.RefOf(original)
	return !hasIndex && !compression.IsMediaType(compression.Uncompressed, original.MediaType)
}

// mustStore reports whether nothing but the cache can supply an original to later builds. An original that the import
// stores stays, because a build that does not push, such as a pipeline's test job, has needed it.
func mustStore(ctx context.Context, build *builds.Build, held, original ocispec.Descriptor) bool {
	wasStored, wasKnown := build.ImportedOriginal(ctx, held, original.Digest)
	if wasStored || !canBeNoted(original) {
		return true
	} else if isPushed, isShipped := build.IsPushed.Load(original.Digest); isShipped {
		return !isPushed
	}
	return !wasKnown
}

// originalOf returns the zero Copy if there is none.
func (e *export) originalOf(ctx context.Context, build *builds.Build, desc ocispec.Descriptor) (_ blobs.Copy, isAvailable bool) {
	if made, ok := build.NewOriginals.Load(manifests.DiffID(desc)); ok && backend.CanBeOriginal(made) {
		return e.Blobs.CopyAt(made, nil), true
	}
	own, _ := build.Converted.Load(desc.Digest)
	imported, isAvailable := build.Original(ctx, desc, e.Store)
	if isAvailable {
		return imported, true
	}
	// A variant with the imported media type is a lost original that an output has recreated. Any other variant exists
	// only because an output forced its compression.
	isKept := func(variant ocispec.Descriptor) bool {
		if chunked.IsZstd(variant) && !build.KeepsZstdOriginals.Load() { // zstd:chunked can replace it
			return false
		}
		return backend.CanBeOriginal(variant) && (variant.Digest == own || variant.MediaType == imported.MediaType)
	}
	if variant, ok := build.StoredVariant(ctx, desc, e.Store, isKept); ok {
		return variant, true
	}
	return imported, false
}
