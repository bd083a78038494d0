package builds

import (
	"maps"
	"slices"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// Source is what an image, a context, a repository or a URL has turned out to be. Builds can share one.
type Source struct {
	Vertex digest.Digest
	// Key is the last of the source's cache keys. For an image, it ignores the other platforms in the index.
	Key string
	// Pin is an image's digest, or a commit.
	Pin string
	// Users is updated by BuildKit: a build that later shares the source is added to it.
	Users session.Group
	// Image is nil for any other source.
	Image *compat.Image
	// Files is nil until BuildKit has fetched the source. BuildKit holds it for as long as a build has the source.
	Files cache.ImmutableRef
}

// locationOf returns where the build with the given session downloads a layer from.
func locationOf(i *compat.Image, layer ocispec.Descriptor, sessionID string) *locations.Location {
	if i.Repository == nil || len(layer.URLs) > 0 {
		return locations.OfProvider(i.Provider(session.NewGroup(sessionID)), "the image's source")
	}
	return &locations.Location{Repository: locations.Repository{Name: i.Repository}, Sessions: []string{sessionID}}
}

// AddSource lists a source until remove is called.
func (t *Tracker) AddSource(source Source) (remove func() error) {
	listed := new(source)
	t.mu.Lock()
	t.sources = append(t.sources, listed)
	t.mu.Unlock()
	for _, b := range t.Of(session.AllSessionIDs(source.Users)) {
		b.addImage(source.Image)
	}
	return func() error {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.sources = slices.DeleteFunc(t.sources, func(other *Source) bool { return other == listed })
		return nil
	}
}

// SetFiles notes that BuildKit has fetched a source.
func (t *Tracker) SetFiles(vertex digest.Digest, files cache.ImmutableRef) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, source := range t.sources {
		if source.Vertex == vertex {
			source.Files = files
		}
	}
}

// Sources returns the sources that the build has now. It has none once its last step and its exports have ended.
func (b *Build) Sources() (sources []Source) {
	b.tracker.mu.Lock()
	for _, source := range b.tracker.sources {
		sources = append(sources, *source)
	}
	b.tracker.mu.Unlock()
	return slices.DeleteFunc(sources, func(s Source) bool { return !b.IsIn(s.Users) })
}

// IsIn reports whether the build's session is one of a step's or a source's sessions.
func (b *Build) IsIn(sessions session.Group) bool {
	return slices.Contains(session.AllSessionIDs(sessions), b.Session())
}

func (b *Build) addImage(image *compat.Image) {
	if image == nil {
		return
	}
	b.mu.Lock()
	if b.images[image] == nil {
		for _, desc := range image.Layers {
			b.images[image] = append(b.images[image], b.blobs.CopyAt(desc, locationOf(image, desc, b.Session())))
		}
	}
	layers := b.images[image]
	b.mu.Unlock()
	b.Use(layers...)
}

// allImages returns the layers of each image that the build has used so far.
func (b *Build) allImages() [][]blobs.Copy {
	for _, source := range b.Sources() { // the build may have joined another build's source
		b.addImage(source.Image)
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
