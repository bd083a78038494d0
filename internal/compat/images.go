package compat

// This file finds out which layers an image has, from what its source has returned for the image's cache key.

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/source"
	"github.com/moby/buildkit/source/containerimage"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// ImageSource is a source that is an image.
type ImageSource struct{ IsInRegistry, Is32Bit bool }

// ImageSourceOf returns nil for any other source.
func ImageSourceOf(id source.Identifier) *ImageSource {
	switch image := id.(type) {
	case *containerimage.ImageIdentifier:
		return &ImageSource{true, is32Bit(image.Platform)}
	case *containerimage.OCIIdentifier:
		return &ImageSource{false, is32Bit(image.Platform)}
	}
	return nil
}

func is32Bit(platform *ocispec.Platform) bool {
	return platform != nil && !strings.Contains(platform.Architecture, "64") && platform.Architecture != "s390x"
}

// Image is an image that builds start from or copy from.
type Image struct {
	Layers []ocispec.Descriptor
	// Repository is nil for an image that is not in a registry.
	Repository reference.Named
	// Provider takes a single build's session, because that session's credentials outlive the vertex.
	Provider func(session.Group) content.Provider
}

// Resolved takes the pin and the options of the image's cache key.
func (s ImageSource) Resolved(ctx context.Context, store content.Provider, pin string, options solver.CacheOpts) *Image {
	image := &Image{}
	for _, desc := range pulledLayers(ctx, store, ocispec.Descriptor{Digest: digest.Digest(pin)}, options) {
		handler := ImageLayerHandler(options, desc.Digest)
		desc.Annotations = map[string]string{}
		maps.Copy(desc.Annotations, handler.Annotations)
		desc.Annotations[SourceRefAnnotation] = handler.Ref
		image.Layers, image.Provider = append(image.Layers, desc), handler.Provider
		if s.IsInRegistry {
			image.Repository, _ = reference.ParseNormalizedNamed(handler.Ref)
		}
	}
	return image
}

// ImageLayerHandler returns a layer's handler from the options of its image's cache key, or nil. The handler's
// annotations include the diff ID.
func ImageLayerHandler(options solver.CacheOpts, blob digest.Digest) *cache.DescHandler {
	handler, _ := options[cache.DescHandlerKey(blob)].(*cache.DescHandler)
	return handler
}

// pulledLayers finds, under a stored manifest or index, the layers that BuildKit made handlers for.
func pulledLayers(ctx context.Context, store content.Provider, root ocispec.Descriptor,
	options solver.CacheOpts,
) []ocispec.Descriptor {
	var manifest struct{ Layers, Manifests []ocispec.Descriptor }
	if text, err := content.ReadBlob(ctx, store, root); err != nil || json.Unmarshal(text, &manifest) != nil {
		return nil // another platform's manifest, which was not pulled
	}
	layers := manifest.Layers
	hasNoHandler := func(desc ocispec.Descriptor) bool { return ImageLayerHandler(options, desc.Digest) == nil }
	if i := slices.IndexFunc(layers, hasNoHandler); i >= 0 {
		layers = layers[:i]
	}
	for _, child := range manifest.Manifests {
		if candidate := pulledLayers(ctx, store, child, options); len(candidate) > len(layers) {
			layers = candidate
		}
	}
	return layers
}
