package importer

// An export that replaces gzip lists the blobs that stock would have written, and stores each layer's zstd:chunked blob
// beside them as an indexed copy. An import swaps the two, so the rest of the daemon sees zstd:chunked layers that have
// originals.

import (
	"context"
	"slices"

	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// indexedCopy returns a layer's indexed copy as a chain of one, and the blob that the steps list for that layer. It
// returns nil if the steps list several blobs of that tar, because an output could then not tell which one to ship.
func (c importedCache) indexedCopy(ctx context.Context, diffID digest.Digest) (indexed *solver.Remote, original blobs.Copy) {
	for _, part := range c.parts {
		if remotes := remotesOf(ctx, part, manifests.IndexedCopyRecord(diffID).String()); len(remotes) > 0 {
			indexed = remotes[0]
			break
		}
	}
	if indexed == nil || len(indexed.Descriptors) != 1 || manifests.DiffID(indexed.Descriptors[0]) != diffID {
		return nil, blobs.Copy{}
	}
	var originals []blobs.Copy
	for blob, listed := range c.blobs() {
		isOtherBlob := manifests.DiffID(listed.Descriptor) == diffID && blob != indexed.Descriptors[0].Digest
		if isOtherBlob && backend.CanBeOriginal(listed.Descriptor) {
			originals = append(originals, listed)
		}
	}
	if len(originals) != 1 {
		return nil, blobs.Copy{}
	}
	return indexed, originals[0]
}

// withIndexedCopies replaces a chain's blobs with their indexed copies. It returns listed itself if it has none.
func (w *importingWorker) withIndexedCopies(ctx context.Context, listed *solver.Remote) *solver.Remote {
	result := listed
	layers, provider := slices.Clone(listed.Descriptors), contentutil.NewMultiProvider(listed.Provider)
	for i, desc := range listed.Descriptors {
		indexed, original := w.cache.indexedCopy(ctx, manifests.DiffID(desc))
		if _, hasFailed := w.failedCopies.Load(desc.Digest); indexed == nil || original.Digest != desc.Digest || hasFailed {
			continue
		}
		layers[i] = compat.WithCreationTimeOf(desc, indexed.Descriptors[0])
		provider.Add(layers[i].Digest, indexed.Provider)
		result = &solver.Remote{Descriptors: layers, Provider: provider}
	}
	return result
}
