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
	// Await waits until a blob is not being sent there early, and reports whether it has arrived.
	Await func(context.Context, digest.Digest) bool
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

// pushedCopy looks for a blob in the repositories that the build pushes to.
func (b *Build) pushedCopy(ctx context.Context, desc ocispec.Descriptor) (blobs.Copy, bool) {
	for _, push := range b.Pushes() {
		name := push.Name.Name()
		desc.Annotations = maps.Clone(desc.Annotations)
		desc.Annotations[compat.SourceRefAnnotation] = name
		at := locations.Location{Repository: push.Repository, Sessions: []string{b.Session()}}
		probe := func() error { return b.blobs.Reach(ctx, desc.Digest, desc.Size, []locations.Location{at}) }
		if b.Check(digest.FromString(name+"@"+desc.Digest.String()), probe) == nil {
			return b.blobs.CopyAt(desc, &at), true
		}
	}
	return blobs.Copy{}, false
}
