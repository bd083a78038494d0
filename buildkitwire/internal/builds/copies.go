package builds

import (
	"context"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

var _ locations.Builds = (*Tracker)(nil)

// IsRunning reports whether a session has a running build.
func (t *Tracker) IsRunning(session string) bool { return len(t.Of([]string{session})) > 0 }

// AnyBeganBefore reports whether a build that is still running began before moment.
func (t *Tracker) AnyBeganBefore(moment time.Time) bool {
	return slices.ContainsFunc(t.All(), func(b *Build) bool { return b.Start.Before(moment) })
}

// CopiesOf returns the blobs with the given diff ID in the running builds' images, caches and repositories.
func (t *Tracker) CopiesOf(diffID digest.Digest) (copies []blobs.Copy) {
	for _, b := range t.All() {
		imported := b.ImportedCopiesOf(diffID)
		copies = slices.Concat(copies, b.imageLayersOf(diffID), imported, b.pushedOriginalsOf(imported))
	}
	return copies
}

// ImportedCopiesOf returns the blobs that the build's imported caches list with the given diff ID.
func (b *Build) ImportedCopiesOf(diffID digest.Digest) (copies []blobs.Copy) {
	for _, cache := range b.imported() {
		for _, listed := range cache.Blobs() {
			if manifests.DiffID(listed.Descriptor) == diffID {
				copies = append(copies, listed)
			}
		}
	}
	return copies
}

func (b *Build) imageLayersOf(diffID digest.Digest) (copies []blobs.Copy) {
	for _, layers := range b.allImages() {
		for _, layer := range layers {
			if manifests.DiffID(layer.Descriptor) == diffID {
				copies = append(copies, layer)
			}
		}
	}
	return copies
}

// MayWorkNextTime reports whether a running build that has failed to get a blob can succeed if it is run again.
func (t *Tracker) MayWorkNextTime(ctx context.Context, blob digest.Digest) bool {
	return slices.ContainsFunc(t.All(), func(b *Build) bool {
		used, ok := b.Find(blob)
		return ok && used.MayWorkNextTime(ctx, b.imageLayersOf(manifests.DiffID(used.Descriptor))) && ctx.Err() == nil
	})
}
