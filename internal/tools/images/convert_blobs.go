package images

import (
	"context"
	"fmt"
	"io"
	"sync"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/oci/stores"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

// parallelLayers keeps the cores busy while other layers are being transferred.
const parallelLayers = 3

// survey finds the source's originals, and the layers already at the destination, which a repeated conversion skips.
func (c *conversion) survey(ctx context.Context) {
	c.earlier, c.originals = map[digest.Digest]ocispec.Descriptor{}, map[digest.Digest]bool{}
	earlier, _ := stores.Layers(ctx, c.to, nil) // usually there is no such tag yet
	for _, l := range earlier {
		if chunked.Is(l.Descriptor) {
			c.earlier[l.DiffID] = l.Descriptor
		}
	}
	layers, _ := stores.Layers(ctx, c.from, nil) // the conversion reports the error
	for _, l := range layers {
		c.originals[l.Digest] = c.originals[l.Digest] || chunked.IsOriginal(l.Descriptor)
	}
}

// listedBlob is a descriptor, with what its manifest says about it.
type listedBlob struct {
	ocispec.Descriptor
	diffID  digest.Digest // empty if the manifest gives none
	inCache bool
}

func (c *conversion) layer(ctx context.Context, listed listedBlob) (ocispec.Descriptor, error) {
	desc, diffID := listed.Descriptor, listed.diffID
	if c.originals[desc.Digest] || chunked.IsOriginal(desc) || manifests.IsOfCacheMount(desc) {
		return desc, c.copyBlob(ctx, desc)
	}
	store := func() (convertedLayer, error) { return c.storeLayer(ctx, listed) }
	once, _ := c.blobs.LoadOrStore(desc.Digest, sync.OnceValues(store))
	converted, err := once()
	if err == nil && diffID != "" && diffID != converted.diffID {
		err = fmt.Errorf("its diff ID is %s, but it is listed as %.100q", converted.diffID, diffID)
	}
	if err != nil {
		return desc, fmt.Errorf("%s: layer %s: %w", c.from, desc.Digest, err)
	}
	result := converted.descriptor()
	result.Annotations = chunked.Announce(desc, converted.annotations).Annotations
	if converted.blob != desc.Digest {
		delete(result.Annotations, chunked.ProfileAnnotation) // the profile refers to the old blob's chunks
	}
	return result, nil
}

func (c *conversion) storeLayer(ctx context.Context, listed listedBlob) (convertedLayer, error) {
	if done, ok := c.alreadyConverted(ctx, c.from, listed); ok {
		return done, c.copyBlob(ctx, listed.Descriptor)
	}
	if done, ok := c.alreadyConverted(ctx, c.to, listedBlob{c.earlier[listed.diffID], listed.diffID, listed.inCache}); ok {
		return done, nil
	}
	c.options.Progress.expect(listed.Size)
	if err := c.slots.Acquire(ctx, 1); err != nil {
		return convertedLayer{}, err
	}
	defer c.slots.Release(1)
	return c.rewriteLayer(ctx, listed.Descriptor, listed.inCache || c.options.ForStargz)
}

// alreadyConverted recognizes a blob that we wrote. Another tool's blob is converted again, so that it gets the compact
// table.
func (c *conversion) alreadyConverted(ctx context.Context, store stores.Store, listed listedBlob) (convertedLayer, bool) {
	desc, forStargz := listed.Descriptor, listed.inCache || c.options.ForStargz
	if !chunked.Is(desc) {
		return convertedLayer{}, false
	}
	announced, _ := chunked.RefOf(desc)
	blob := fetch.ReaderAt(ctx, store.Source(desc))
	ref, err := index.Describe(blob, desc.Size)
	if err != nil || ref.TOCDigest != announced.TOCDigest {
		return convertedLayer{}, false
	}
	if !listed.inCache {
		if sharesFrames, err := index.SharesFrames(blob, desc.Size); sharesFrames || err != nil { // other tools cannot read that
			return convertedLayer{}, false
		}
	}
	done := convertedLayer{blob: desc.Digest, diffID: listed.diffID, index: ref, annotations: chunked.PodmanAnnotationsOf(desc)}
	if forStargz || done.annotations == nil {
		done.annotations, err = annotationsFor(blob, ref, forStargz)
	}
	return done, err == nil
}

func annotationsFor(blob io.ReaderAt, ref index.Ref, forStargz bool) (map[string]string, error) {
	if forStargz {
		return chunked.Annotations(ref), nil
	}
	return chunked.PodmanAnnotations(blob, ref)
}

// rewriteLayer converts a layer into a temporary file first, because storing a blob needs its digest up front.
func (c *conversion) rewriteLayer(ctx context.Context, desc ocispec.Descriptor, forStargz bool) (convertedLayer, error) {
	body, err := c.from.Source(desc).ReadRange(ctx, 0, desc.Size)
	if err != nil {
		return convertedLayer{}, err
	}
	defer body.Close()
	spool, err := scratch.File("")
	if err != nil {
		return convertedLayer{}, err
	}
	defer spool.Close()
	converted, err := convertLayer(spool, c.options.Progress.watch(ctx, stores.Verified(body, desc)), c.options.Level)
	if err == nil {
		converted.annotations, err = annotationsFor(spool, converted.index, forStargz)
	}
	if err != nil {
		return converted, err
	}
	stored := converted.descriptor()
	return converted, c.to.Put(ctx, stored, stores.Reopener(spool, stored.Size))
}

func (c *conversion) copyBlob(ctx context.Context, desc ocispec.Descriptor) error {
	desc.Annotations = nil
	if from, ok := c.from.(*stores.Repository); ok { // within one registry, the blob is then mounted
		desc.Annotations = map[string]string{manifests.SourceKey(from.Name): reference.Path(from.Name)}
	}
	return c.to.Put(ctx, desc, func() (io.ReadCloser, error) {
		c.options.Progress.expect(desc.Size)
		body, err := c.from.Source(desc).ReadRange(ctx, 0, desc.Size)
		if err != nil {
			return nil, err
		}
		return struct {
			io.Reader
			io.Closer
		}{c.options.Progress.watch(ctx, body), body}, nil
	})
}
