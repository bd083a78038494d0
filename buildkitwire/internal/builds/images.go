package builds

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/source"
	"github.com/moby/buildkit/source/containerimage"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// image is an image that builds start from or copy from.
type image struct {
	// users is updated by BuildKit: a build that later shares the image's vertex is added to it.
	users  session.Group
	layers []ocispec.Descriptor
	// repository is nil for an image that is not in a registry.
	repository reference.Named
	// provider takes a single build's session, because that session's credentials outlive the vertex.
	provider func(session.Group) content.Provider
}

// locationOf returns where the build with the given session downloads a layer from.
func (i *image) locationOf(layer ocispec.Descriptor, sessionID string) *locations.Location {
	if i.repository == nil || len(layer.URLs) > 0 {
		return locations.OfProvider(i.provider(session.NewGroup(sessionID)), "the image's source")
	}
	return &locations.Location{Repository: locations.Repository{Name: i.repository}, Sessions: []string{sessionID}}
}

// Watch wraps an image source so that it reports each image's layers to the tracker. BuildKit asks the source for every
// image's cache key, even if a cache hit then makes the image unnecessary.
func (t *Tracker) Watch(images source.Source, store content.Provider) source.Source {
	return watchedSource{images, t, store}
}

type watchedSource struct {
	source.Source
	tracker *Tracker
	store   content.Provider
}

func (s watchedSource) Resolve(ctx context.Context, id source.Identifier, sessions *session.Manager, vertex solver.Vertex) (source.SourceInstance, error) {
	instance, err := s.Source.Resolve(ctx, id, sessions, vertex)
	if err != nil {
		return nil, err
	}
	_, isInRegistry := id.(*containerimage.ImageIdentifier)
	return watchedImage{instance, s, is32BitImage(id), isInRegistry}, nil
}

type watchedImage struct {
	source.SourceInstance
	source       watchedSource
	is32Bit      bool
	isInRegistry bool
}

func (i watchedImage) CacheKey(ctx context.Context, job solver.JobContext, index int) (key, pin string, handlers solver.CacheOpts, done bool, err error) {
	key, pin, handlers, done, err = i.SourceInstance.CacheKey(ctx, job, index)
	if err != nil || job == nil || index > 0 {
		return key, pin, handlers, done, err
	}
	if handlers = WithUsers(handlers, job); i.is32Bit {
		handlers[has32BitImage{}] = true
	}
	found := &image{users: job.Session()}
	for _, desc := range i.source.layersOf(ctx, ocispec.Descriptor{Digest: digest.Digest(pin)}, handlers) {
		handler := compat.ImageLayerHandler(handlers, desc.Digest)
		desc.Annotations = map[string]string{}
		maps.Copy(desc.Annotations, handler.Annotations) // these include the diff ID
		desc.Annotations[compat.SourceRefAnnotation] = handler.Ref
		found.layers, found.provider = append(found.layers, desc), handler.Provider
		if i.isInRegistry {
			found.repository, _ = reference.ParseNormalizedNamed(handler.Ref)
		}
	}
	return key, pin, handlers, done, job.Cleanup(i.source.tracker.add(found))
}

func (i watchedImage) Snapshot(ctx context.Context, job solver.JobContext) (cache.ImmutableRef, error) {
	ref, err := i.SourceInstance.Snapshot(ctx, job)
	if pulled := i.source.tracker.Pulled; pulled != nil && ref != nil && job != nil && err == nil {
		if err := pulled(ctx, ref, job.Session()); err != nil {
			return nil, errors.Join(err, ref.Release(context.WithoutCancel(ctx)))
		}
	}
	return ref, err
}

// layersOf finds, under a stored manifest or index, the layers that BuildKit made handlers for.
func (s watchedSource) layersOf(ctx context.Context, root ocispec.Descriptor, handlers solver.CacheOpts) []ocispec.Descriptor {
	var manifest manifests.Manifest
	if text, err := content.ReadBlob(ctx, s.store, root); err != nil || json.Unmarshal(text, &manifest) != nil {
		return nil // another platform's manifest, which was not pulled
	}
	layers := manifest.Layers
	if i := slices.IndexFunc(layers, func(desc ocispec.Descriptor) bool { return compat.ImageLayerHandler(handlers, desc.Digest) == nil }); i >= 0 {
		layers = layers[:i]
	}
	for _, child := range manifest.Manifests {
		if candidate := s.layersOf(ctx, child, handlers); len(candidate) > len(layers) {
			layers = candidate
		}
	}
	return layers
}

func (t *Tracker) add(found *image) (remove func() error) {
	t.mu.Lock()
	t.images = append(t.images, found)
	t.mu.Unlock()
	t.share(found)
	return func() error {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.images = slices.DeleteFunc(t.images, func(other *image) bool { return other == found })
		return nil
	}
}

// share adds an image to the builds that currently use it.
func (t *Tracker) share(found *image) {
	for _, b := range t.Of(session.AllSessionIDs(found.users)) {
		b.mu.Lock()
		if b.images[found] == nil {
			for _, desc := range found.layers {
				b.images[found] = append(b.images[found], b.blobs.CopyAt(desc, found.locationOf(desc, b.session)))
			}
		}
		layers := b.images[found]
		b.mu.Unlock()
		b.Use(layers...)
	}
}

// allImages returns the layers of each image that the build has used so far.
func (b *Build) allImages() [][]blobs.Copy {
	b.tracker.mu.Lock()
	resolved := slices.Clone(b.tracker.images)
	b.tracker.mu.Unlock()
	for _, found := range resolved {
		b.tracker.share(found)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Values(b.images))
}

// BaseLayers finds the build's images in a chain, whatever their compression, and returns their layers by position in
// the chain. An image counts only if all its layers appear, but they can start at any position.
func (b *Build) BaseLayers(chain []ocispec.Descriptor) map[int]blobs.Copy {
	images := b.allImages()
	base := map[int]blobs.Copy{}
	for at := 0; at < len(chain); {
		var longest []blobs.Copy
		for _, layers := range images {
			if n := len(layers); n > len(longest) && at+n <= len(chain) && slices.EqualFunc(layers, chain[at:at+n], isSameTar) {
				longest = layers
			}
		}
		for i, layer := range longest {
			base[at+i] = layer
		}
		at += max(len(longest), 1)
	}
	return base
}

func isSameTar(layer blobs.Copy, desc ocispec.Descriptor) bool {
	return manifests.DiffID(layer.Descriptor) == manifests.DiffID(desc)
}
