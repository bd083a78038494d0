package importer

import (
	"context"
	"slices"

	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/contentutil"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// asHeld replaces a chain's blobs with the blobs of the daemon's existing records for the same layers, and returns how
// many layers have such a record. An export to zstd:chunked converted those blobs, so BuildKit would treat them as new
// layers. It would then mount layers that it already has on disk, and give a cache mount based on them a new directory.
func (w *importingWorker) asHeld(ctx context.Context, listed *solver.Remote) (_ *solver.Remote, reused int) {
	held := w.longestHeld(ctx, compat.Stack{}, listed.Descriptors)
	provider := contentutil.NewMultiProvider(listed.Provider)
	for i, desc := range held {
		if desc.Digest != listed.Descriptors[i].Digest {
			provider.Add(desc.Digest, w.importer.Store)
		}
	}
	return &solver.Remote{Descriptors: slices.Concat(held, listed.Descriptors[len(held):]), Provider: provider}, len(held)
}

func (w *importingWorker) longestHeld(ctx context.Context, below compat.Stack, listed []ocispec.Descriptor) []ocispec.Descriptor {
	if len(listed) == 0 {
		return nil
	}
	var longest []ocispec.Descriptor
	for _, form := range w.formsOf(ctx, listed[0]) {
		ref, _ := chunked.RefOf(form)
		stack := below.With(form.Digest, manifests.DiffID(form), ref.TOCDigest)
		if !stack.HasRecord(ctx, w.CacheManager()) {
			continue
		}
		if above := w.longestHeld(ctx, stack, listed[1:]); len(above) >= len(longest) {
			longest = slices.Insert(above, 0, form)
		}
	}
	return longest
}

// formsOf returns the descriptors that the daemon's record of a layer may have: the layer's own, and those of the blobs
// that this daemon converted it from. The record of a blob that was made here has no index digest, even if the stored
// blob has an index.
func (w *importingWorker) formsOf(ctx context.Context, desc ocispec.Descriptor) (forms []ocispec.Descriptor) {
	blobs := []ocispec.Descriptor{desc}
	if w.cache.IsChunked() {
		for _, variant := range compat.Variants(ctx, w.importer.Store, desc.Digest) {
			variant.Annotations[labels.LabelUncompressed] = manifests.DiffID(desc).String()
			blobs = append(blobs, variant)
		}
	}
	for _, blob := range blobs {
		if _, isIndexed := chunked.RefOf(blob); isIndexed && w.importer.Blobs.IsStored(ctx, blob.Digest) {
			forms = append(forms, chunked.Announce(blob, nil))
		}
		forms = append(forms, chunked.WithTOCDigest(blob))
	}
	return forms
}
