// Package chunked reads and writes the annotations that lead from an OCI descriptor to a blob's index.
//
// A descriptor must not have both podman's annotations and stargz's, so set annotations only with [Announce].
package chunked

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"strconv"
	"strings"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
)

const (
	ownPrefix = "io.github.lazylayer."
	// tailSizeAnnotation saves a request per layer. Stock BuildKit drops it when it
	// exports the layer again, so nothing may depend on it.
	tailSizeAnnotation = ownPrefix + "tail-size"
	// ownDigestAnnotation replaces toc.digest on a descriptor with podman's annotations, because podman's
	// digest cannot verify the compact table.
	ownDigestAnnotation = ownPrefix + "toc-digest"
	// ProfileAnnotation holds a layer's access profile. Storing the profile in the manifest means that
	// exporting or importing it costs no request.
	ProfileAnnotation = ownPrefix + "profile"
	// OriginalAnnotation tells the tools that a cache keeps this blob unconverted, for use in image outputs.
	OriginalAnnotation = ownPrefix + "original"

	podmanPrefix           = "io.github.containers.zstd-chunked."
	podmanDigestAnnotation = podmanPrefix + "manifest-checksum"
)

// ProfileOf returns a descriptor's access profile, which may be empty or invalid.
func ProfileOf(desc ocispec.Descriptor) string { return desc.Annotations[ProfileAnnotation] }

// IsOriginal reports whether desc has the OriginalAnnotation.
func IsOriginal(desc ocispec.Descriptor) bool { return desc.Annotations[OriginalAnnotation] != "" }

// IsZstd reports whether a layer is zstd, with or without an index.
func IsZstd(desc ocispec.Descriptor) bool { return strings.HasSuffix(desc.MediaType, "zstd") }

// RefOf returns the index that a descriptor announces, in any format.
func RefOf(desc ocispec.Descriptor) (index.Ref, bool) {
	announced := desc.Annotations[estargz.TOCJSONDigestAnnotation]
	switch desc.MediaType {
	case ocispec.MediaTypeImageLayerGzip, images.MediaTypeDockerSchema2LayerGzip:
	case ocispec.MediaTypeImageLayerZstd, images.MediaTypeDockerSchema2LayerZstd:
		announced = cmp.Or(announced, desc.Annotations[ownDigestAnnotation], desc.Annotations[podmanDigestAnnotation])
	default:
		return index.Ref{}, false
	}
	tocDigest, err := digest.Parse(announced)
	if err != nil {
		return index.Ref{}, false
	}
	tailSize, _ := strconv.ParseInt(desc.Annotations[tailSizeAnnotation], 10, 64)
	return index.Ref{TOCDigest: tocDigest, BlobSize: desc.Size, TailSize: max(tailSize, 0)}, true
}

// Is reports whether a descriptor announces a zstd:chunked layer. It is false for eStargz.
func Is(desc ocispec.Descriptor) bool {
	_, indexed := RefOf(desc)
	return indexed && IsZstd(desc)
}

// Annotations returns the annotations that announce an index as BuildKit and stargz-snapshotter expect.
func Annotations(ref index.Ref) map[string]string {
	annotations := map[string]string{estargz.TOCJSONDigestAnnotation: ref.TOCDigest.String()}
	if ref.TailSize > 0 {
		annotations[tailSizeAnnotation] = strconv.FormatInt(ref.TailSize, 10)
	}
	return annotations
}

// Announce returns desc with all of its format annotations replaced by the given ones. The old ones must go,
// because podman fails on a descriptor that has both podman's and stargz's annotations.
func Announce(desc ocispec.Descriptor, annotations map[string]string) ocispec.Descriptor {
	all := map[string]string{}
	for key, value := range desc.Annotations {
		if !strings.Contains(key, "zstd-chunked") && !strings.Contains(key, "stargz") && !describesOwnIndex(key) {
			all[key] = value
		}
	}
	maps.Copy(all, annotations)
	desc.Annotations = all
	return desc
}

func describesOwnIndex(key string) bool {
	return key == ownDigestAnnotation || key == tailSizeAnnotation
}

// WithTOCDigest returns desc with the index announced by toc.digest. BuildKit needs that annotation: it is the
// only one that makes BuildKit name a snapshot after the index, and that BuildKit keeps in its records.
func WithTOCDigest(desc ocispec.Descriptor) ocispec.Descriptor {
	if ref, indexed := RefOf(desc); indexed && desc.Annotations[estargz.TOCJSONDigestAnnotation] == "" {
		return Announce(desc, Annotations(ref))
	}
	return desc
}

// StargzAnnotationsOf returns the stargz annotations of desc that BuildKit stores and exports again.
func StargzAnnotationsOf(desc ocispec.Descriptor) map[string]string {
	kept := map[string]string{}
	for _, key := range []string{estargz.TOCJSONDigestAnnotation, estargz.StoreUncompressedSizeAnnotation} {
		if value := desc.Annotations[key]; value != "" {
			kept[key] = value
		}
	}
	return kept
}

// PodmanAnnotationsOf returns podman's annotations of desc, together with lazylayer's annotations for the
// index. It returns nil if desc has none for podman.
func PodmanAnnotationsOf(desc ocispec.Descriptor) map[string]string {
	if desc.Annotations[podmanDigestAnnotation] == "" {
		return nil
	}
	found := maps.Clone(desc.Annotations)
	maps.DeleteFunc(found, func(key, _ string) bool {
		return !strings.HasPrefix(key, podmanPrefix) && !describesOwnIndex(key)
	})
	return found
}

// PodmanAnnotations reads a blob's table of contents, and returns the annotations that announce it to podman.
// If podman would fail on the layer, it returns [Annotations] instead, and podman then pulls the whole layer.
func PodmanAnnotations(blob io.ReaderAt, ref index.Ref) (map[string]string, error) {
	sections, err := index.PodmanSections(blob, ref)
	if errors.Is(err, index.ErrUnsupported) {
		return Annotations(ref), nil
	} else if err != nil {
		return nil, err
	}
	position := func(s index.Section) string { return fmt.Sprintf("%d:%d:%d", s.Offset, s.StoredSize, s.Size) }
	annotations := map[string]string{
		podmanDigestAnnotation:             sections.StoredTOCDigest.String(),
		podmanPrefix + "manifest-position": position(sections.TOC) + ":1",
		podmanPrefix + "tarsplit-position": position(sections.TarSplit),
	}
	if own, err := index.Describe(blob, ref.BlobSize); err == nil && own.TOCDigest == ref.TOCDigest {
		annotations[ownDigestAnnotation] = own.TOCDigest.String()
		annotations[tailSizeAnnotation] = strconv.FormatInt(own.TailSize, 10)
	}
	return annotations, nil
}

// Describe returns what a descriptor claims about its layer.
func Describe(desc ocispec.Descriptor, diffID digest.Digest) layer.Description {
	ref, _ := RefOf(desc)
	ref.BlobSize = desc.Size
	return layer.Description{Blob: desc.Digest, Index: ref, DiffID: diffID, Profile: ProfileOf(desc)}
}
