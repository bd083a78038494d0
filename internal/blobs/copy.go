package blobs

import (
	"context"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Copy is a blob together with a location where one build can get it. It implements the content provider that
// BuildKit's exporters need.
type Copy struct {
	ocispec.Descriptor
	location *locations.Location
	reader   *Reader
}

// CopyAt returns the Copy of a blob at a location. location may be nil if the blob is stored, or if the table
// knows its locations.
func (r *Reader) CopyAt(desc ocispec.Descriptor, location *locations.Location) Copy {
	return Copy{desc, location, r}
}

// remote is not metered, because the store that BuildKit writes the blob to counts the bytes.
func (b Copy) remote() remote {
	from := b.reader.remoteOf(b.Digest)
	from.desc, from.isUnmetered = b.Descriptor, true
	if b.location != nil {
		from.preferred = []locations.Location{*b.location}
	}
	return from
}

// ReaderAt opens the blob. Reading it from start to end takes one request, whatever the size of the reads.
func (b Copy) ReaderAt(ctx context.Context, _ ocispec.Descriptor) (content.ReaderAt, error) {
	if err := b.Digest.Validate(); err != nil {
		return nil, err
	}
	return fetch.NewBuffered(ranges.InBackground(ctx), b.reader.plain(b.remote()), b.Size), nil
}

// Source returns a source that gives up quickly, for a caller that can do without the blob.
func (b Copy) Source() fetch.Source {
	from := b.remote()
	from.isBrief, from.onlyPreferred, from.isUnmetered = true, true, false
	return b.reader.plain(from)
}

// Info returns the blob's digest and size without making a request.
func (b Copy) Info(context.Context, digest.Digest) (content.Info, error) {
	return content.Info{Digest: b.Digest, Size: b.Size}, nil
}

// InPlaceOf returns a descriptor of the copy to use in place of held. It keeps the annotations that BuildKit
// would keep, and names the repository from which a push can mount the blob.
func (b Copy) InPlaceOf(held ocispec.Descriptor) ocispec.Descriptor {
	annotations := chunked.StargzAnnotationsOf(b.Descriptor)
	annotations[labels.LabelUncompressed] = manifests.DiffID(held).String()
	if created, ok := held.Annotations[compat.CreatedAtAnnotation]; ok {
		annotations[compat.CreatedAtAnnotation] = created
	}
	if source, err := reference.ParseNormalizedNamed(b.Annotations[compat.SourceRefAnnotation]); err == nil {
		annotations[manifests.SourceKey(source)] = reference.Path(source)
	}
	return ocispec.Descriptor{MediaType: b.MediaType, Digest: b.Digest, Size: b.Size, URLs: b.URLs, Annotations: annotations}
}
