package blobs

import (
	"context"
	"io"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Standalone reads blobs outside a daemon. It has one login for each registry, no builds and no store.
type Standalone struct{ reader *Reader }

// NewStandalone returns a Standalone. Blobs that it has to download whole go into unnamed files in dir, or in
// $TMPDIR if dir is empty.
func NewStandalone(hosts docker.RegistryHosts, options ranges.Options, costs *layer.Table, dir string) Standalone {
	return Standalone{NewReader(Options{
		Locations: locations.NewTable(locations.NoBuilds), Ranges: options, Costs: costs, Waits: &Waits{}, ScratchDir: dir,
		HostsOf:  func(context.Context, locations.Location) docker.RegistryHosts { return hosts },
		CopiesOf: func(digest.Digest) []Copy { return nil },
	}, nil, nil)}
}

// Add records that a repository has a blob. An empty media type or a zero size does not overwrite a known value.
func (s Standalone) Add(desc ocispec.Descriptor, repository reference.Named) {
	s.reader.options.Locations.SetSizeAndType(desc)
	s.reader.options.Locations.AddRepositoryByName(desc.Digest, repository, nil)
}

// Source is [Reader.Source].
func (s Standalone) Source(blob digest.Digest) fetch.Source { return s.reader.Source(blob) }

// SourceForOneUse is like Source, for a short-lived command. It never keeps a copy of a large blob that is read whole.
func (s Standalone) SourceForOneUse(blob digest.Digest) fetch.Source {
	return sourceFunc(func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		from := s.reader.remoteOf(blob)
		if length == from.desc.Size && length > maxSmallBlob {
			return s.reader.plain(from).ReadRange(ctx, offset, length)
		}
		return s.reader.ranged(from).ReadRange(ctx, offset, length)
	})
}

// maxSmallBlob is the most that is read to get an index whose size is unknown.
const maxSmallBlob = 64 << 10

// Download writes a whole blob to dest, and fails unless it matches its digest.
func (s Standalone) Download(ctx context.Context, blob digest.Digest, size int64, dest io.Writer) error {
	source := s.reader.plain(s.reader.remoteOf(blob).withSize(size))
	return writeVerified(dest, blob, func(dest io.Writer) error { return copyRange(ctx, dest, source, 0, size) })
}
