package manifests

// A cache that stock would have written as gzip lists stock's blobs as its steps' layers, because stock ships whatever
// is listed there. Each layer's zstd:chunked blob is its indexed copy, and has a record that no step asks for.

import (
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// IndexedCopyRecord returns the digest of the record that holds a layer's indexed copy. It is part of the stored format.
func IndexedCopyRecord(diffID digest.Digest) digest.Digest {
	return compat.RootRecordDigest(digest.FromString("lazylayer indexed copy v1 " + diffID.String()))
}

// IndexedCopies returns a cache's indexed copies, by diff ID.
func (m *Manifest) IndexedCopies(config *cachetypes.CacheConfig) map[digest.Digest]ocispec.Descriptor {
	copies, byDigest := map[digest.Digest]ocispec.Descriptor{}, m.Blobs()
	for _, record := range config.Records {
		for _, result := range record.Results {
			if len(record.Inputs) > 0 || result.LayerIndex < 0 || result.LayerIndex >= len(config.Layers) {
				continue
			}
			if desc := byDigest[config.Layers[result.LayerIndex].Blob]; record.Digest == IndexedCopyRecord(DiffID(desc)) {
				copies[DiffID(desc)] = desc
			}
		}
	}
	return copies
}
