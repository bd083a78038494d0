package backend

// These records are part of the stored format, in every type of cache. No step asks for them.

import (
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// ChunkedRecord marks a zstd:chunked cache, for backends that lose annotations.
var ChunkedRecord = compat.RootRecordDigest(digest.FromString("lazylayer zstd:chunked v1"))

// OriginalRecord returns the digest of the record that holds a layer's original.
func OriginalRecord(diffID digest.Digest) digest.Digest {
	return compat.RootRecordDigest(digest.FromString("lazylayer original v1 " + diffID.String()))
}

// CanBeOriginal reports whether this kind of blob can be a layer's original.
func CanBeOriginal(desc ocispec.Descriptor) bool { return manifests.IsTar(desc) && !chunked.Is(desc) }
