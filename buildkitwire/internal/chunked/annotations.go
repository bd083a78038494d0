// Package chunked is zstd:chunked as BuildKit and OCI descriptors see it: a
// compression type, and the annotations that lead to a blob's index.
package chunked

import (
	"strconv"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
)

// tailSizeAnnotation saves a request per layer. Stock BuildKit drops it when it
// exports the layer again, so nothing may depend on it.
const tailSizeAnnotation = "io.github.lazylayer.tail-size"

// ProfileAnnotation holds what the last build read of a layer. In the manifest
// it costs no request, to export or to import.
const ProfileAnnotation = "io.github.lazylayer.profile"

// ProfileOf returns a descriptor's access profile, which may be empty or nonsense.
func ProfileOf(desc ocispec.Descriptor) fetch.Profile {
	return fetch.Profile(desc.Annotations[ProfileAnnotation])
}

// RefOf returns the index that a descriptor announces, if it announces one.
func RefOf(desc ocispec.Descriptor) (index.Ref, bool) {
	tocDigest, err := digest.Parse(desc.Annotations[estargz.TOCJSONDigestAnnotation])
	if err != nil || desc.MediaType != ocispec.MediaTypeImageLayerZstd && desc.MediaType != images.MediaTypeDockerSchema2LayerZstd {
		return index.Ref{}, false
	}
	tailSize, _ := strconv.ParseInt(desc.Annotations[tailSizeAnnotation], 10, 64)
	return index.Ref{TOCDigest: tocDigest, BlobSize: desc.Size, TailSize: max(tailSize, 0)}, true
}

// Annotations returns what RefOf needs on a descriptor.
func Annotations(ref index.Ref) map[string]string {
	annotations := map[string]string{estargz.TOCJSONDigestAnnotation: ref.TOCDigest.String()}
	if ref.TailSize > 0 {
		annotations[tailSizeAnnotation] = strconv.FormatInt(ref.TailSize, 10)
	}
	return annotations
}
