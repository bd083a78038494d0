package origin

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"strconv"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Copy is a blob together with a location where one build can get it. It implements the content provider that
// BuildKit's exporters need.
type Copy struct {
	ocispec.Descriptor
	location *Location
	catalog  *Catalog
}

// CopyAt returns the Copy of a blob at a location. location may be nil if the blob is stored, or if the catalog
// knows its locations.
func (c *Catalog) CopyAt(desc ocispec.Descriptor, location *Location) Copy {
	return Copy{desc, location, c}
}

// read returns a read of the copy. The read is not metered, because the store that BuildKit writes the blob to
// counts the bytes.
func (b Copy) read() read {
	r := b.catalog.readOf(b.Digest)
	r.desc, r.isUnmetered = b.Descriptor, true
	if b.location != nil {
		r.locations = []Location{*b.location}
	}
	return r
}

// ReaderAt opens the blob. Reading it from start to end takes one request, whatever the size of the reads.
func (b Copy) ReaderAt(ctx context.Context, _ ocispec.Descriptor) (content.ReaderAt, error) {
	if err := b.Digest.Validate(); err != nil {
		return nil, err
	}
	return fetch.NewBuffered(ranges.InBackground(ctx), sourceFunc(b.read().plain), b.Size), nil
}

// Source returns a source that gives up quickly, for a caller that can do without the blob.
func (b Copy) Source() fetch.Source {
	r := b.read()
	r.isBrief, r.isConfined, r.isUnmetered = true, true, false
	return sourceFunc(r.plain)
}

// Info returns the blob's digest and size without making a request.
func (b Copy) Info(context.Context, digest.Digest) (content.Info, error) {
	return content.Info{Digest: b.Digest, Size: b.Size}, nil
}

var providerCount atomic.Int64

// LocationOf returns a Location for blobs that only one of BuildKit's providers can reach. host names the
// server in messages.
func LocationOf(provider content.Provider, host string) *Location {
	source := func(desc ocispec.Descriptor) fetch.Source {
		return sourceFunc(func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
			blob, err := provider.ReaderAt(ctx, desc)
			if err != nil {
				return nil, refuseUnlessTemporary(err)
			}
			body := bufio.NewReader(refusingReader{io.NewSectionReader(blob, offset, length)})
			if _, err := body.Peek(1); offset > 0 && err != nil && !isTemporary(err) { // some can only read from offset 0
				body.Reset(refusingReader{io.NewSectionReader(blob, 0, offset+length)})
				if _, err := io.CopyN(io.Discard, body, offset); err != nil {
					return nil, errors.Join(err, blob.Close())
				}
			}
			return readCloser{body, blob.Close}, nil
		})
	}
	return &Location{Store: &Store{Name: "provider " + strconv.FormatInt(providerCount.Add(1), 10), Host: host, Open: OpenerOf(source)}}
}

// isTemporary reports whether a provider's error is temporary. A provider can fail in any way, so only known
// network and server faults count.
func isTemporary(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.As(err, new(*net.OpError)) || ranges.IsTemporaryStatus(ranges.StatusOf(err))
}

func refuseUnlessTemporary(err error) error {
	if err == nil || isTemporary(err) {
		return err
	}
	return ranges.Refusal(err)
}

type refusingReader struct{ io.Reader }

func (r refusingReader) Read(dest []byte) (int, error) {
	n, err := r.Reader.Read(dest)
	return n, refuseUnlessTemporary(err)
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
