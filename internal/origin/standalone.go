package origin

import (
	"cmp"
	"context"
	"io"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Standalone is a catalog for use outside a daemon. It has one login for each registry, no builds and no store.
type Standalone struct{ catalog *Catalog }

// NewStandalone returns a Standalone. Blobs that it has to download whole go into unnamed files in dir, or in
// $TMPDIR if dir is empty.
func NewStandalone(hosts docker.RegistryHosts, options ranges.Options, table *layer.Table, dir string) Standalone {
	c := newCatalog(ranges.NewClient(options), func(context.Context, Location) docker.RegistryHosts { return hosts }, noBuilds{}, table)
	c.files.dir = dir
	return Standalone{c}
}

type noBuilds struct{}

func (noBuilds) IsRunning(string) bool         { return false }
func (noBuilds) AnyBeganBefore(time.Time) bool { return false }
func (noBuilds) CopiesOf(digest.Digest) []Copy { return nil }

// Add records that a repository has a blob. An empty media type or a zero size does not overwrite a known value.
func (s Standalone) Add(desc ocispec.Descriptor, repository reference.Named) {
	s.catalog.update(desc.Digest, func(e *entry) {
		e.description.MediaType = cmp.Or(desc.MediaType, e.description.MediaType)
		e.description.Index.BlobSize = cmp.Or(desc.Size, e.description.Index.BlobSize)
	})
	s.catalog.AddRepositoryByName(desc.Digest, repository, nil)
}

// Source is [Catalog.Source].
func (s Standalone) Source(blob digest.Digest) fetch.Source { return s.catalog.Source(blob) }

// SourceForOneUse is like Source, for a short-lived command. It does not fetch an index twice.
func (s Standalone) SourceForOneUse(blob digest.Digest) fetch.Source {
	return sourceFunc(func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		r := s.catalog.readOf(blob)
		if tail, ok := s.catalog.tails.pieceOf(r.desc); ok && offset >= tail.Offset {
			return tail.held(ctx, offset, length)
		} else if length == r.desc.Size && (ok || length > maxSmallBlob) {
			return r.bulk(ctx, offset, length)
		}
		return r.part(ctx, offset, length)
	})
}

// maxSmallBlob is the most that is read to get an index whose size is unknown.
const maxSmallBlob = 64 << 10

// Download writes a whole blob to dest, and fails unless it matches its digest.
func (s Standalone) Download(ctx context.Context, blob digest.Digest, size int64, dest io.Writer) error {
	r := s.catalog.readOf(blob).withSize(size)
	return writeVerified(dest, blob, func(dest io.Writer) error { return copyRange(ctx, dest, sourceFunc(r.bulk), 0, size) })
}
