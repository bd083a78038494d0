package outputs

// A reproducible image must have the same digest after a hit as with no cache. So it never gets a cache's own blob, our
// own gzip, nor an original with another compression. Such a layer is compressed again, as BuildKit would have done.

import (
	"context"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/exporter/exptypes"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// asksForStocksBytes reports whether the request makes the output reproducible. The frontend can do so too.
func (o *output) asksForStocksBytes() bool {
	return o.findEpoch(nil) || isSetTo(o.attrs, "rewrite-timestamp", true) || o.build.Request.GetCompatibilityVersion() != 0
}

// findEpoch reports whether the output or the frontend's metadata has set SOURCE_DATE_EPOCH.
func (o *output) findEpoch(metadata map[string][]byte) bool {
	if epoch, isSet := o.attrs[string(exptypes.OptKeySourceDateEpoch)]; isSet {
		return epoch != ""
	}
	return setsEpoch(metadata)
}

func setsEpoch(metadata map[string][]byte) bool {
	for key, epoch := range metadata { // there is a key for each platform
		if strings.HasPrefix(key, exptypes.ExporterEpochKey) && len(epoch) > 0 {
			return true
		}
	}
	return false
}

// NoteEpoch makes a build reproducible if its frontend's metadata has a SOURCE_DATE_EPOCH.
func NoteEpoch(build *builds.Build, metadata map[string][]byte) {
	if setsEpoch(metadata) {
		build.IsReproducible.Store(true)
	}
}

// isRewritten reports whether BuildKit compresses all but the base's layers itself, with other times.
func (o *output) isRewritten() bool { return o.hasEpoch && isSetTo(o.attrs, "rewrite-timestamp", true) }

// reproducibleRemotes returns the blobs that the image would have with no cache.
func (o *output) reproducibleRemotes(ctx context.Context, request compat.BlobsRequest) ([]*solver.Remote, error) {
	wanted := request.Compression.Type
	remotes, err := o.Converter.GetRemotes(ctx, request.Unforced())
	if err != nil {
		return nil, err
	}
	held := remotes[0].Descriptors
	base, originals := o.build.BaseLayers(held), o.build.OriginalsOf(ctx, held, o.Store).Found
	stocks := &stocksBytes{wanted, map[digest.Digest]bool{}, map[digest.Digest]bool{}}
	isRemade := make([]bool, len(held))
	var probes sync.WaitGroup
	for i, desc := range held {
		ofImage, isBase := base[i]
		stocks.ofImages[ofImage.Digest] = true
		shipped, isConverted := o.Blobs.CopyAt(desc, nil), o.build.MayBeConverted(desc)
		if isConverted {
			shipped, stocks.suspects[desc.Digest] = originals[i], originals[i].Digest != desc.Digest
		} else if used, ok := o.build.Find(desc.Digest); ok {
			shipped = used
		}
		if !isBase && !o.isRewritten() {
			probes.Go(func() {
				isRemade[i] = isConverted && !hasCompression(shipped.Descriptor, wanted) || o.mayBeParallelGzip(ctx, shipped)
			})
		}
	}
	probes.Wait()
	var remade []int
	for i, desc := range held {
		if isRemade[i] {
			remade, stocks.suspects[desc.Digest] = append(remade, i), true
		}
	}
	if wanted == compression.Zstd || wanted == compression.Gzip {
		request.Compression.Type = stocks
	}
	if remotes, err = o.originalRemotes(ctx, request, remade); err != nil {
		return nil, err
	}
	if !o.isRewritten() {
		o.build.KeepsZstdOriginals.Store(true)
	}
	o.noteRemade(held, remotes[0].Descriptors, remade)
	return remotes, nil
}

// mayBeParallelGzip reads a gzip blob's header. If it cannot, it is safe to compress the layer again.
func (o *output) mayBeParallelGzip(ctx context.Context, blob blobs.Copy) bool {
	if !compression.IsMediaType(compression.Gzip, blob.MediaType) {
		return false
	}
	isOurs, isKnown := o.isParallel.Load(blob.Digest) // BuildKit asks for the layers twice, and must get the same blobs
	if !isKnown {
		found, err := compress.IsParallelGzip(fetch.ReaderAt(ctx, blob.Source()), blob.Size)
		isOurs, _ = o.isParallel.LoadOrStore(blob.Digest, found || err != nil)
	}
	return isOurs
}

// stocksBytes is BuildKit's zstd or gzip, except that it takes none of our own blobs for that compression.
type stocksBytes struct {
	compression.Type
	// ofImages has the base images' own blobs. suspects has blobs that may be ours, and need not be stored.
	ofImages, suspects map[digest.Digest]bool
}

func (s *stocksBytes) NeedsConversion(ctx context.Context, store content.Store, desc ocispec.Descriptor) (bool, error) {
	if isNeeded, err := s.Type.NeedsConversion(ctx, store, desc); isNeeded || err != nil || s.ofImages[desc.Digest] {
		return isNeeded, err
	}
	blob, err := store.ReaderAt(ctx, desc)
	if err != nil {
		return chunked.Is(desc) || s.suspects[desc.Digest], nil // BuildKit asks again once it has downloaded the blob
	}
	defer blob.Close()
	if s.Type == compression.Gzip {
		return compress.IsParallelGzip(blob, desc.Size)
	}
	_, err = index.DescribeAny(blob, desc.Size)
	return err == nil, nil
}
