package builds

// This file has the repositories that a build pushes images to. They supply those images' blobs to later builds, so that
// a cache need not store them.

import (
	"context"
	"maps"
	"slices"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// Push is a repository that one of the build's outputs pushes to.
type Push struct {
	locations.Repository
	Uploads
}

// Uploads are the blobs that are sent to a repository during the build.
type Uploads interface {
	// Await waits until a blob is not being sent, and reports whether it has arrived.
	Await(context.Context, digest.Digest) bool
}

// AddPush notes a repository.
func (b *Build) AddPush(push Push) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.pushes = append(b.pushes, push)
}

// Pushes returns what was passed to AddPush.
func (b *Build) Pushes() []Push {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.pushes)
}

// inRepositories returns a copy of a blob in each repository that the build pushes to, whether or not it is there.
func (b *Build) inRepositories(desc ocispec.Descriptor) (copies []blobs.Copy) {
	for _, push := range b.Pushes() {
		desc.Annotations = maps.Clone(desc.Annotations)
		desc.Annotations[compat.SourceRefAnnotation] = push.Name.Name()
		at := &locations.Location{Repository: push.Repository, Sessions: []string{b.Session()}}
		copies = append(copies, b.blobs.CopyAt(desc, at))
	}
	return copies
}

// pushedCopy looks for a blob in the repositories that the build pushes to.
func (b *Build) pushedCopy(ctx context.Context, desc ocispec.Descriptor) (blobs.Copy, bool) {
	for _, pushed := range b.inRepositories(desc) {
		place := digest.FromString(pushed.Annotations[compat.SourceRefAnnotation] + "@" + desc.Digest.String())
		if b.Check(place, func() error { return pushed.Reach(ctx) }) == nil {
			return pushed, true
		}
	}
	return blobs.Copy{}, false
}

// pushedOriginalsOf returns where the build's repositories would have the originals of some imported blobs.
func (b *Build) pushedOriginalsOf(imported []blobs.Copy) (copies []blobs.Copy) {
	for _, cache := range b.imported() {
		for _, held := range imported {
			if original, _ := cache.Original(b.ctx, held.Descriptor); original.Digest != "" {
				copies = append(copies, b.inRepositories(original.Descriptor)...)
			}
		}
	}
	return copies
}
