// Package manifests reads the manifests of images and of BuildKit caches.
//
// Anyone who can push can write a manifest, so a digest may be invalid, a diff ID may be false, and a chain may
// be a cycle.
package manifests

import (
	"fmt"
	"net/url"
	"slices"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/distribution/reference"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/util/attestation"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Manifest is an image manifest or an OCI index. A cache can be stored as either.
type Manifest struct {
	ocispec.Manifest
	Manifests []ocispec.Descriptor `json:"manifests"`
}

// Is reports whether desc is an image manifest or an index.
func Is(desc ocispec.Descriptor) bool {
	return images.IsManifestType(desc.MediaType) || images.IsIndexType(desc.MediaType)
}

var tarTypes = []string{
	ocispec.MediaTypeImageLayer, ocispec.MediaTypeImageLayerGzip, ocispec.MediaTypeImageLayerZstd,
	images.MediaTypeDockerSchema2Layer, images.MediaTypeDockerSchema2LayerGzip, images.MediaTypeDockerSchema2LayerZstd,
}

// IsTar reports whether desc is a tar layer. It is false for a layer that is encrypted or kept outside the registry.
func IsTar(desc ocispec.Descriptor) bool {
	return slices.Contains(tarTypes, desc.MediaType) && len(desc.URLs) == 0
}

// DiffID returns the digest that a descriptor claims for its tar.
func DiffID(desc ocispec.Descriptor) digest.Digest {
	return digest.Digest(desc.Annotations[labels.LabelUncompressed])
}

// CacheMountAnnotation marks the blobs in a cache that belong to cache mounts, and so are not the layers of any step.
const CacheMountAnnotation = "io.github.lazylayer.cache-mount"

// IsOfCacheMount reports whether desc has the CacheMountAnnotation.
func IsOfCacheMount(desc ocispec.Descriptor) bool {
	return desc.Annotations[CacheMountAnnotation] != ""
}

// SourceKey returns the key of the label or annotation that lists which repositories of a registry have a blob.
func SourceKey(repository reference.Named) string {
	return labels.LabelDistributionSource + "." + (&url.URL{Host: reference.Domain(repository)}).Hostname()
}

// AttestedBy returns the digest of the image that desc attests, or "" if desc is not an attestation.
func AttestedBy(desc ocispec.Descriptor) digest.Digest {
	return digest.Digest(desc.Annotations[attestation.DockerAnnotationReferenceDigest])
}

// IsCacheConfig reports whether desc is the config of a BuildKit cache.
func IsCacheConfig(desc ocispec.Descriptor) bool {
	return desc.MediaType == cachetypes.CacheConfigMediaTypeV0
}

// CacheConfig returns the descriptor of the cache's config, if m is the manifest of a cache.
func (m *Manifest) CacheConfig() (ocispec.Descriptor, bool) {
	if i := slices.IndexFunc(m.Manifests, IsCacheConfig); i >= 0 {
		return m.Manifests[i], true
	}
	return m.Config, IsCacheConfig(m.Config)
}

// Blobs returns the descriptors that m lists, except an image manifest's config.
func (m *Manifest) Blobs() map[digest.Digest]ocispec.Descriptor {
	byDigest := map[digest.Digest]ocispec.Descriptor{}
	for _, desc := range slices.Concat(m.Layers, m.Manifests) {
		byDigest[desc.Digest] = desc
	}
	return byDigest
}

// LongestChain returns the cache's longest stack of layers, lowest first. It prefers their indexed copies.
func (m *Manifest) LongestChain(config *cachetypes.CacheConfig) (chain []ocispec.Descriptor, err error) {
	const maxDepth = 1000 // also stops a cycle
	layers, byDigest := config.Layers, m.Blobs()
	top, longest := -1, 0
	for candidate := range layers {
		depth := 0
		for i := candidate; i != -1; i = layers[i].ParentIndex {
			depth++
			if i < 0 || i >= len(layers) || depth > maxDepth {
				return nil, fmt.Errorf("the cache's config has a broken chain of layers, or one over the limit of %d", maxDepth)
			}
		}
		if depth > longest && !IsOfCacheMount(byDigest[layers[candidate].Blob]) {
			top, longest = candidate, depth
		}
	}
	copies := m.IndexedCopies(config)
	for i := top; i != -1; i = layers[i].ParentIndex {
		desc, ok := byDigest[layers[i].Blob]
		if !ok {
			return nil, fmt.Errorf("the cache's manifest lacks layer %q", layers[i].Blob)
		}
		if indexed, ok := copies[DiffID(desc)]; ok {
			desc = indexed
		}
		chain = append(chain, desc)
	}
	slices.Reverse(chain)
	return chain, nil
}
