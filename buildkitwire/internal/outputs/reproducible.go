package outputs

// An image with SOURCE_DATE_EPOCH must have the same digest after a hit as with no cache. So it never gets a cache's
// own blob, nor an original with another compression. Such a layer is compressed again, as BuildKit would have done.

import (
	"context"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/exporter"
	"github.com/moby/buildkit/exporter/exptypes"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// hasEpoch reports whether the output or the frontend has set SOURCE_DATE_EPOCH, for any platform.
func (o *output) hasEpoch(source *exporter.Source) bool {
	if epoch, isSet := o.attrs[string(exptypes.OptKeySourceDateEpoch)]; isSet {
		return epoch != ""
	}
	for key, epoch := range source.Metadata {
		if strings.HasPrefix(key, exptypes.ExporterEpochKey) && len(epoch) > 0 {
			return true
		}
	}
	return false
}

// reproducibleRemotes returns the blobs that the image would have with no cache.
func (o *output) reproducibleRemotes(ctx context.Context, request compat.BlobsRequest) ([]*solver.Remote, error) {
	wanted := request.Compression.Type
	remotes, err := o.Converter.GetRemotes(ctx, request.Unforced())
	if err != nil {
		return nil, err
	}
	held := remotes[0].Descriptors
	base, originals := o.build.BaseLayers(held), o.build.OriginalsOf(ctx, held, o.Store).Found
	isRewritten := isSetTo(o.attrs, "rewrite-timestamp", true) // BuildKit then compresses all but the base's layers itself
	plain := &plainZstd{compression.Zstd, map[digest.Digest]bool{}, map[digest.Digest]bool{}}
	var remade []int
	for i, desc := range held {
		ofImage, isBase := base[i]
		plain.ofImages[ofImage.Digest] = true
		if !o.build.MayBeConverted(desc) {
			continue
		}
		plain.ofCaches[desc.Digest] = originals[i].Digest != desc.Digest
		if !isBase && !isRewritten && !hasCompression(originals[i].Descriptor, wanted) {
			remade = append(remade, i)
		}
	}
	if wanted == compression.Zstd {
		request.Compression.Type = plain
	}
	if remotes, err = o.originalRemotes(ctx, request, remade); err != nil {
		return nil, err
	}
	if !isRewritten {
		o.build.KeepsZstdOriginals.Store(true)
	}
	o.noteRemade(held, remotes[0].Descriptors, remade)
	return remotes, nil
}

// plainZstd is BuildKit's zstd type, except that it does not take a cache's zstd:chunked blob for zstd.
type plainZstd struct {
	compression.Type
	// ofImages has the base images' own blobs. ofCaches has blobs that may be zstd:chunked without saying so.
	ofImages, ofCaches map[digest.Digest]bool
}

func (p *plainZstd) NeedsConversion(ctx context.Context, store content.Store, desc ocispec.Descriptor) (bool, error) {
	if p.ofImages[desc.Digest] || !chunked.Is(desc) && !p.ofCaches[desc.Digest] {
		return p.Type.NeedsConversion(ctx, store, desc)
	}
	blob, err := store.ReaderAt(ctx, desc)
	if err != nil {
		return true, nil // BuildKit asks again once it has downloaded the blob
	}
	defer blob.Close()
	_, err = index.DescribeAny(blob, desc.Size)
	return err == nil, nil
}
