package compress

// A step that runs again often gives a layer that an imported cache has already. Such a repeat is only hashed, and the build
// then ships and exports the blobs that it would after a hit.
//
// BuildKit attaches only stored blobs to records, and only from the bottom up. So a repeat's record gets no blob, nor do
// the records above it. This also keeps the cache's unverified blob from builds that did not import it.

import (
	"context"
	"errors"
	"hash"
	"io"
	"maps"
	"slices"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// startSize is how much of a tar tells whether it may be a repeat. It is part of the stored format.
const startSize = 256 << 10

var errRepeat = errors.New("an imported cache has the layer")

// startHash hashes the start of a tar.
type startHash struct {
	hash    hash.Hash
	missing int
}

func newStartHash() *startHash { return &startHash{digest.SHA256.Hash(), startSize} }

func (h *startHash) Write(p []byte) (int, error) {
	n := min(len(p), h.missing)
	h.hash.Write(p[:n])
	h.missing -= n
	return len(p), nil
}

// digest is empty for a shorter tar, which is quicker to compress than to look for.
func (h *startHash) digest() digest.Digest {
	if h.missing > 0 {
		return ""
	}
	return digest.NewDigest(digest.SHA256, h.hash)
}

// repeatFilter holds a tar's start back. If that is a known start, it only hashes the tar. Otherwise it passes the tar on.
type repeatFilter struct {
	dest    io.Writer
	isKnown func(start digest.Digest) bool
	held    []byte
	diffID  digest.Digester // set if the start is known
}

func (f *repeatFilter) Write(p []byte) (int, error) {
	if f.isKnown == nil {
		return f.dest.Write(p)
	}
	f.held = append(f.held, p...)
	if len(f.held) < startSize {
		return len(p), nil
	}
	if f.isKnown(digest.FromBytes(f.held[:startSize])) {
		f.diffID = digest.SHA256.Digester()
		f.dest = f.diffID.Hash()
	}
	return len(p), f.flush()
}

func (f *repeatFilter) flush() error {
	_, err := f.dest.Write(f.held)
	f.held, f.isKnown = nil, nil
	return err
}

// compressStep compresses a step's layer. It fails if the layer is a repeat, unless the demand includes those.
func (p *pipeline) compressStep(ctx context.Context, record cache.ImmutableRef, d demand) (ocispec.Descriptor, error) {
	for d.includesRepeats || !p.isRepeat(record) {
		made, err := p.compressFor(ctx, p.changesOf(record, d.includesRepeats), d)
		if !errors.Is(err, errRepeat) { // the layer may be a repeat only for another build that shares the job
			return made, err
		}
	}
	return ocispec.Descriptor{}, errRepeat
}

// writeUnlessRepeat is writeChanges, but writes nothing and fails if the layer is a repeat.
func (p *pipeline) writeUnlessRepeat(ctx context.Context, record cache.ImmutableRef, dest io.Writer) error {
	starts := slices.Collect(maps.Values(p.build.ImportedStarts()))
	if len(starts) == 0 || !p.mayHaveRepeats() {
		return p.writeChanges(ctx, record, dest)
	}
	filter := &repeatFilter{dest: dest, isKnown: func(start digest.Digest) bool { return slices.Contains(starts, start) }}
	if err := p.writeChanges(ctx, record, filter); err != nil {
		return err
	} else if filter.diffID == nil {
		return filter.flush()
	}
	for _, imported := range p.build.ImportedCopiesOf(filter.diffID.Digest()) {
		if chunked.Is(imported.Descriptor) && imported.Check(ctx) == nil {
			p.Locations.Add(imported.Descriptor)
			p.build.Use(imported)
			p.repeats.Store(record.ID(), imported)
			return errRepeat
		}
	}
	return p.writeChanges(ctx, record, dest)
}

// mayHaveRepeats is false with an inline cache, for which BuildKit makes the missing blobs without asking the worker.
func (p *pipeline) mayHaveRepeats() bool {
	isInline := func(export *controlapi.CacheOptionsEntry) bool { return export.GetType() == "inline" }
	return !slices.ContainsFunc(p.build.Request.GetCache().GetExports(), isInline) && !p.build.IgnoresCaches() &&
		!p.build.IsReproducible.Load() && !p.build.HasOtherImages.Load()
}

// hasGzip reports whether a repeat's gzip original is within the build's reach.
func (p *pipeline) hasGzip(ctx context.Context, imported blobs.Copy) bool {
	original, isAvailable := p.build.Original(ctx, imported.Descriptor, p.Store)
	return isAvailable && original.MediaType == ocispec.MediaTypeImageLayerGzip
}

func (p *pipeline) isRepeat(record cache.ImmutableRef) bool {
	_, ok := p.repeats.Load(record.ID())
	return ok
}

// firstRepeat returns the position of a chain's lowest repeat. It returns -1 if there is none, or if one is below a merge or
// has no blob of the format.
func (p *pipeline) firstRepeat(ctx context.Context, chain cache.RefList, f format) int {
	first, below := -1, ""
	for i, record := range chain {
		imported, isRepeat := p.repeats.Load(record.ID())
		if isRepeat && f.layout == gzipBlocks && !p.hasGzip(ctx, imported) {
			return -1
		} else if isRepeat && first < 0 {
			first = i
		}
		if parent, ok := compat.ParentOf(record); first >= 0 && (!ok || parent != below) {
			return -1
		}
		below = record.ID()
	}
	return first
}

// withRepeats returns the blobs of a chain that has a repeat at position first. lower returns those below it.
func (p *pipeline) withRepeats(ctx context.Context, request compat.BlobsRequest, chain cache.RefList, first int, d demand,
	lower func(compat.BlobsRequest) ([]*solver.Remote, error),
) ([]*solver.Remote, error) {
	below := &solver.Remote{Provider: p.Store}
	if first > 0 {
		request.Ref, request.All = chain[first-1], false
		remotes, err := lower(request)
		if err != nil {
			return nil, err
		}
		below = remotes[0]
	}
	layers := slices.Concat(below.Descriptors, make([]ocispec.Descriptor, len(chain)-first))
	provider := contentutil.NewMultiProvider(below.Provider)
	var work errgroup.Group
	work.SetLimit(parallelLayers())
	for i := first; i < len(chain); i++ {
		work.Go(func() error {
			blob, err := p.unattachedBlob(ctx, chain[i], d, request.Create)
			if err == nil {
				provider.Add(blob.Digest, blob)
				layers[i] = compat.WithCreationTime(blob.Descriptor, chain[i].GetCreatedAt())
			}
			return err
		})
	}
	err := work.Wait()
	return []*solver.Remote{{Descriptors: layers, Provider: convertedProvider{provider, below.Provider}}}, err
}

// unattachedBlob returns the blob of a repeat, or of a layer above one.
func (p *pipeline) unattachedBlob(ctx context.Context, record cache.ImmutableRef, d demand, create bool) (blobs.Copy, error) {
	if !create && !p.isRepeat(record) && p.started(record.ID(), d.formats[0]) == nil {
		return blobs.Copy{}, cache.ErrNoBlobs
	}
	made, err := p.compressStep(ctx, record, d)
	if imported, ok := p.repeats.Load(record.ID()); ok {
		return imported, nil
	}
	if err == nil && d.formats[0].layout == gzipBlocks {
		p.build.NewOriginals.Store(manifests.DiffID(made), made)
	}
	return p.Blobs.CopyAt(made, nil), err
}
