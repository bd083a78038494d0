package blobs

import (
	"context"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// The labels in which BuildKit keeps a stored blob's descriptor, and its other compressions.
const (
	mediaTypeLabel        = "buildkit.io/blob/mediatype"
	annotationLabelPrefix = "buildkit.io/blob/annotation."
	variantLabelPrefix    = "containerd.io/gc.ref.content.blob-"
)

// Variants returns the stored blobs that BuildKit has converted a blob from or to, oldest first.
func Variants(ctx context.Context, store content.InfoProvider, blob digest.Digest) (variants []ocispec.Descriptor) {
	var stored []content.Info
	own, _ := store.Info(ctx, blob) // one that is not stored has none
	for key, value := range own.Labels {
		if other := digest.Digest(value); strings.HasPrefix(key, variantLabelPrefix) && other != blob {
			if info, err := store.Info(ctx, other); err == nil {
				stored = append(stored, info)
			}
		}
	}
	slices.SortFunc(stored, func(a, b content.Info) int { return a.CreatedAt.Compare(b.CreatedAt) })
	for _, info := range stored {
		desc := ocispec.Descriptor{MediaType: info.Labels[mediaTypeLabel], Digest: info.Digest, Size: info.Size, Annotations: map[string]string{}}
		for label, value := range info.Labels {
			if key, ok := strings.CutPrefix(label, annotationLabelPrefix); ok {
				desc.Annotations[key] = value
			}
		}
		variants = append(variants, desc)
	}
	return variants
}
