package stores

import (
	"context"
	"errors"
	"fmt"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/platforms"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// Layer is a blob at one position in an image or a cache.
type Layer struct {
	ocispec.Descriptor
	DiffID digest.Digest
	// Parent is the position of the layer below, or -1.
	Parent int
	// ImagePlatform is empty in a cache.
	ImagePlatform string
}

// Layers lists the layers of the image or cache that the store's tag names. From an OCI index it takes the
// image that best matches platform, or all images if platform is nil. In the result, digests are valid and
// parents form no cycle.
func Layers(ctx context.Context, store Store, platform *ocispec.Platform) ([]Layer, error) {
	layers, _, err := LayersAndBuilds(ctx, store, platform)
	return layers, err
}

// LayersAndBuilds is like Layers, and also returns the builds that a cache holds. Their layers' positions are those in
// the list.
func LayersAndBuilds(ctx context.Context, store Store, platform *ocispec.Platform) ([]Layer, []sharedcache.Build, error) {
	top, err := store.Resolve(ctx)
	if err != nil {
		return nil, nil, err
	}
	l := lister{store: store, platform: platform}
	if err := l.add(ctx, top); err != nil {
		return nil, nil, err
	}
	for _, layer := range l.layers {
		if layer.Digest.Validate() != nil || layer.DiffID.Validate() != nil || layer.Size < 0 {
			return nil, nil, fmt.Errorf("%s: layer %.100q has no valid digest, diff ID or size", store, layer.Digest)
		}
	}
	return l.layers, l.builds, nil
}

type lister struct {
	store     Store
	platform  *ocispec.Platform
	layers    []Layer
	builds    []sharedcache.Build
	manifests int
}

// ErrNoSuchPlatform means that an OCI index has no image for the platform. Its text is worded to be wrapped in
// the middle of a sentence.
var ErrNoSuchPlatform = errors.New("has no image for")

// MaxManifests bounds the work that nested indexes can cause.
const MaxManifests = 1000

func (l *lister) add(ctx context.Context, desc ocispec.Descriptor) error {
	if !manifests.Is(desc) {
		return fmt.Errorf("%s is of type %.100q, and neither an image nor a cache", l.store, desc.MediaType)
	}
	l.manifests++
	if l.manifests > MaxManifests {
		return fmt.Errorf("%s has more than %d manifests", l.store, MaxManifests)
	}
	m, err := ReadJSON[manifests.Manifest](ctx, l.store, desc)
	if err != nil {
		return err
	}
	if config, isCache := m.CacheConfig(); isCache {
		return l.addCache(ctx, &m, config)
	}
	if !images.IsIndexType(desc.MediaType) {
		return l.addImage(ctx, &m.Manifest)
	}
	chosen, err := l.choose(m.Manifests)
	for i := 0; err == nil && i < len(chosen); i++ {
		err = l.add(ctx, chosen[i])
	}
	return err
}

func (l *lister) choose(candidates []ocispec.Descriptor) (chosen []ocispec.Descriptor, err error) {
	var offered []string
	for _, candidate := range candidates {
		switch {
		case !manifests.Is(candidate) || manifests.AttestedBy(candidate) != "":
		case l.platform == nil:
			chosen = append(chosen, candidate)
		case candidate.Platform != nil && !platforms.Only(*l.platform).Match(*candidate.Platform):
			offered = append(offered, platforms.Format(*candidate.Platform))
		case chosen == nil || l.prefers(candidate.Platform, chosen[0].Platform):
			chosen = []ocispec.Descriptor{candidate}
		}
	}
	if chosen == nil && l.platform != nil {
		return nil, fmt.Errorf("%s %w %s, only for %.40q", l.store, ErrNoSuchPlatform, platforms.Format(*l.platform), offered)
	}
	return chosen, nil
}

func (l *lister) prefers(a, b *ocispec.Platform) bool {
	return a != nil && (b == nil || platforms.Only(*l.platform).Less(*a, *b))
}

func (l *lister) addImage(ctx context.Context, manifest *ocispec.Manifest) error {
	if kind := manifest.Config.MediaType; !images.IsConfigType(kind) {
		return fmt.Errorf("%s has a config of type %.100q, and is neither an image nor a cache", l.store, kind)
	}
	config, err := ReadJSON[ocispec.Image](ctx, l.store, manifest.Config)
	if err != nil {
		return err
	}
	if len(config.RootFS.DiffIDs) != len(manifest.Layers) {
		return fmt.Errorf("%s lists %d layers, but its config %d", l.store, len(manifest.Layers), len(config.RootFS.DiffIDs))
	}
	parent := -1
	for i, desc := range manifest.Layers {
		l.layers = append(l.layers, Layer{desc, config.RootFS.DiffIDs[i], parent, platforms.Format(config.Platform)})
		parent = len(l.layers) - 1
	}
	return nil
}

func (l *lister) addCache(ctx context.Context, m *manifests.Manifest, configDesc ocispec.Descriptor) error {
	config, err := ReadJSON[cachetypes.CacheConfig](ctx, l.store, configDesc)
	if err != nil {
		return err
	}
	if _, err := m.LongestChain(&config); err != nil {
		return fmt.Errorf("%s: %w", l.store, err)
	}
	if contents, err := sharedcache.Parse(config); err == nil && len(l.layers) == 0 { // the layers are of use even so
		l.builds = contents.Builds
	}
	first, byDigest := len(l.layers), m.Blobs()
	for _, listed := range config.Layers {
		desc, ok := byDigest[listed.Blob]
		if !ok {
			return fmt.Errorf("%s: the cache's manifest lacks layer %.100q", l.store, listed.Blob)
		}
		layer := Layer{Descriptor: desc, DiffID: manifests.DiffID(desc), Parent: -1}
		if listed.ParentIndex != -1 {
			layer.Parent = first + listed.ParentIndex
		}
		l.layers = append(l.layers, layer)
	}
	swapIndexedCopies(l.layers[first:], m.IndexedCopies(&config))
	return nil
}

// swapIndexedCopies shows a cache as the daemon uses it: the steps have the indexed copies, and stock's blobs are
// originals.
func swapIndexedCopies(layers []Layer, copies map[digest.Digest]ocispec.Descriptor) {
	originals := map[digest.Digest]ocispec.Descriptor{}
	for _, layer := range layers {
		if indexed, ok := copies[layer.DiffID]; ok && indexed.Digest != layer.Digest {
			layer.Annotations = map[string]string{chunked.OriginalAnnotation: "v1"}
			originals[layer.DiffID] = layer.Descriptor
		}
	}
	for i, layer := range layers {
		switch original, ok := originals[layer.DiffID]; {
		case ok && layer.Digest == copies[layer.DiffID].Digest && layer.Parent == -1:
			layers[i].Descriptor = original
		case ok:
			layers[i].Descriptor = copies[layer.DiffID]
		}
	}
}
