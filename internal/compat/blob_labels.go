package compat

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/cache"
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
	own, _ := store.Info(ctx, blob) // a blob that is not stored has no variants
	for key, value := range own.Labels {
		if other := digest.Digest(value); strings.HasPrefix(key, variantLabelPrefix) && other != blob {
			if info, err := store.Info(ctx, other); err == nil {
				stored = append(stored, info)
			}
		}
	}
	slices.SortFunc(stored, func(a, b content.Info) int { return a.CreatedAt.Compare(b.CreatedAt) })
	for _, info := range stored {
		variants = append(variants, DescriptorOf(info))
	}
	return variants
}

// DescriptorOf returns what BuildKit knows of a stored blob.
func DescriptorOf(info content.Info) ocispec.Descriptor {
	desc := ocispec.Descriptor{MediaType: info.Labels[mediaTypeLabel], Digest: info.Digest, Size: info.Size}
	desc.Annotations = map[string]string{}
	for label, value := range info.Labels {
		if key, ok := strings.CutPrefix(label, annotationLabelPrefix); ok {
			desc.Annotations[key] = value
		}
	}
	return desc
}

// WithCreationTimeOf gives desc the creation time of another blob of the same layer. An image's history shows that
// time for a step that was a cache hit.
func WithCreationTimeOf(other, desc ocispec.Descriptor) ocispec.Descriptor {
	if created, ok := other.Annotations[CreatedAtAnnotation]; ok {
		desc.Annotations = maps.Clone(desc.Annotations)
		desc.Annotations[CreatedAtAnnotation] = created
	}
	return desc
}

// WithCreationTime returns desc as BuildKit describes the blob of a record that was created at that time.
func WithCreationTime(desc ocispec.Descriptor, created time.Time) ocispec.Descriptor {
	annotations := map[string]string{CreatedAtAnnotation: created.Format(time.RFC3339Nano)}
	return WithCreationTimeOf(ocispec.Descriptor{Annotations: annotations}, desc)
}

// DescriptorLabels is the reverse of DescriptorOf. It leaves out annotations that are too long for a label.
func DescriptorLabels(mediaType string, annotations map[string]string) map[string]string {
	all := map[string]string{mediaTypeLabel: mediaType}
	for key, value := range annotations {
		if labels.Validate(annotationLabelPrefix+key, value) == nil {
			all[annotationLabelPrefix+key] = value
		}
	}
	return all
}

// AddVariant registers a stored blob as another compression of a record's blob. BuildKit then uses the variant instead
// of converting the record's blob, counts its size, and prunes it with the record.
func AddVariant(ctx context.Context, store content.Manager, manager leases.Manager, record cache.RefMetadata,
	variant ocispec.Descriptor,
) error {
	if err := holdVariant(ctx, manager, record, variant.Digest); err != nil {
		return err
	}
	link := func(from, to digest.Digest, set map[string]string) error {
		set[variantLabelPrefix+to.String()] = to.String()
		var fields []string
		for key := range set {
			fields = append(fields, "labels."+key)
		}
		_, err := store.Update(ctx, content.Info{Digest: from, Labels: set}, fields...)
		return err
	}
	if err := link(variant.Digest, BlobOf(record), DescriptorLabels(variant.MediaType, variant.Annotations)); err != nil {
		return err
	}
	return errors.Join(link(BlobOf(record), variant.Digest, map[string]string{}), ForgetSize(record))
}
