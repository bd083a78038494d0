package s3

import (
	"time"

	"github.com/containerd/containerd/v2/pkg/labels"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// An s3 manifest has no room for annotations, so what they would say is in an object
// beside it. That stays true of its blobs when stock BuildKit writes the manifest again.
const indexesSuffix = ".lazylayer-v1"

// storedIndexes is that object.
type storedIndexes map[digest.Digest]storedIndex

type storedIndex struct {
	TOCDigest digest.Digest `json:"tocDigest"`
	TailSize  int64         `json:"tailSize,omitempty"`
	Profile   fetch.Profile `json:"profile,omitempty"`
}

func (indexes storedIndexes) describe(layer cachetypes.CacheLayer) ocispec.Descriptor {
	listed, annotations := layer.Annotations, map[string]string{}
	if stored, ok := indexes[layer.Blob]; ok && stored.TOCDigest.Validate() == nil {
		annotations = chunked.Annotations(index.Ref{TOCDigest: stored.TOCDigest, TailSize: stored.TailSize})
		annotations[chunked.ProfileAnnotation] = string(stored.Profile)
	}
	annotations[labels.LabelUncompressed] = listed.DiffID.String()
	if !listed.CreatedAt.IsZero() {
		annotations[compat.CreatedAtAnnotation] = listed.CreatedAt.Format(time.RFC3339Nano)
	}
	return ocispec.Descriptor{MediaType: listed.MediaType, Digest: layer.Blob, Size: listed.Size, Annotations: annotations}
}
