package builds

import (
	"slices"
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/blobs"
)

// Use records layers that the build may need.
func (b *Build) Use(layers ...blobs.Copy) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, used := range layers {
		if !slices.ContainsFunc(b.layers, func(known blobs.Copy) bool { return known.Digest == used.Digest }) {
			b.layers = append(b.layers, used)
		}
	}
}

// Layers returns the layers that were passed to Use.
func (b *Build) Layers() []blobs.Copy {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.layers)
}

// Find returns the layer with the given blob, if it was passed to Use.
func (b *Build) Find(blob digest.Digest) (blobs.Copy, bool) {
	for _, used := range b.Layers() {
		if used.Digest == blob {
			return used, true
		}
	}
	return blobs.Copy{}, false
}

// Uses reports whether a layer with the given blob was passed to Use.
func (b *Build) Uses(blob digest.Digest) bool {
	_, ok := b.Find(blob)
	return ok
}

// Check calls probe once for each blob, and remembers its answer.
func (b *Build) Check(blob digest.Digest, probe func() error) error {
	once, _ := b.probes.LoadOrStore(blob, sync.OnceValue(probe))
	return once()
}
