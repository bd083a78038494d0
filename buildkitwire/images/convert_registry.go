package images

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/distribution/reference"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/util/attestation"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/manifests"
	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
)

// parallelLayers keeps the cores busy while other layers are on the wire.
const parallelLayers = 3

// conversion copies one image or cache, from its leaves up.
type conversion struct {
	from, to *repository
	options  ConvertOptions
	layers   sync.Map // source digest → func() (convertedLayer, error), so that each is done once
}

// document keeps the fields of a manifest or a config that we do not know.
type document map[string]json.RawMessage

func (d document) set(key string, value any) (err error) {
	d[key], err = json.Marshal(value)
	return err
}

func convertReference(ctx context.Context, source, dest string, options ConvertOptions) (_ digest.Digest, err error) {
	c := conversion{options: options}
	if c.from, err = openRepository(source); err != nil {
		return "", err
	}
	if c.to, err = openRepository(dest); err != nil {
		return "", err
	}
	if _, pinned := c.to.name.(reference.Digested); pinned {
		return "", fmt.Errorf("%s has a digest, which conversion changes: give it a tag", c.to.name)
	}
	top, err := c.from.resolve(ctx)
	if err != nil {
		return "", err
	}
	if !isManifest(top) {
		return "", fmt.Errorf("%s is of type %q, and neither an image nor a cache", c.from.name, top.MediaType)
	}
	converted, err := c.manifest(ctx, top, true)
	return converted.Digest, err
}

// manifest writes OCI media types, since Docker's have no standard one for zstd.
func (c *conversion) manifest(ctx context.Context, desc ocispec.Descriptor, tag bool) (ocispec.Descriptor, error) {
	fields, err := readJSON[document](ctx, c.from, desc)
	if err != nil {
		return desc, err
	}
	listKey, mediaType := "layers", ocispec.MediaTypeImageManifest
	if images.IsIndexType(desc.MediaType) {
		listKey, mediaType = "manifests", ocispec.MediaTypeImageIndex
	}
	var children []ocispec.Descriptor
	var config ocispec.Descriptor
	err = json.Unmarshal(fields[listKey], &children)
	if err == nil && listKey == "layers" {
		err = json.Unmarshal(fields["config"], &config)
		children = append(children, config)
	}
	if err != nil {
		return desc, fmt.Errorf("%s: manifest %s: %w", c.from.name, desc.Digest, err)
	}
	if children, err = c.children(ctx, children); err != nil {
		return desc, err
	}
	if listKey == "layers" {
		children, err = children[:len(children)-1], fields.set("config", children[len(children)-1])
	}
	if err := errors.Join(err, fields.set(listKey, children), fields.set("mediaType", mediaType)); err != nil {
		return desc, err
	}
	desc.MediaType = mediaType
	return c.pushDocument(ctx, desc, fields, tag)
}

func (c *conversion) children(ctx context.Context, before []ocispec.Descriptor) ([]ocispec.Descriptor, error) {
	after := slices.Clone(before)
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(parallelLayers)
	for i, desc := range before {
		if !manifests.IsCacheConfig(desc) {
			group.Go(func() (err error) {
				after[i], err = c.child(groupCtx, desc)
				return err
			})
		}
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	// A cache's config and an attestation name their siblings by digest.
	renamed := map[digest.Digest]digest.Digest{}
	for i := range before {
		renamed[before[i].Digest] = after[i].Digest
	}
	for i, desc := range after {
		if subject, ok := renamed[digest.Digest(desc.Annotations[attestation.DockerAnnotationReferenceDigest])]; ok {
			desc.Annotations[attestation.DockerAnnotationReferenceDigest] = subject.String()
		}
		if manifests.IsCacheConfig(desc) {
			var err error
			if after[i], err = c.cacheConfig(ctx, desc, renamed); err != nil {
				return nil, err
			}
		}
	}
	return after, nil
}

func (c *conversion) child(ctx context.Context, desc ocispec.Descriptor) (ocispec.Descriptor, error) {
	if err := desc.Digest.Validate(); err != nil {
		return desc, fmt.Errorf("%s lists %q: %w", c.from.name, desc.Digest, err)
	}
	switch {
	case isManifest(desc):
		return c.manifest(ctx, desc, false)
	case images.IsNonDistributable(desc.MediaType):
		return desc, nil
	case images.IsLayerType(desc.MediaType):
		return c.layer(ctx, desc)
	case desc.MediaType == images.MediaTypeDockerSchema2Config:
		desc.MediaType = ocispec.MediaTypeImageConfig
	}
	return desc, c.copyBlob(ctx, desc)
}

func (c *conversion) copyBlob(ctx context.Context, desc ocispec.Descriptor) error {
	return c.to.push(ctx, desc, false, func() (io.ReadCloser, error) { return c.from.source(desc).ReadRange(ctx, 0, desc.Size) })
}

func (c *conversion) layer(ctx context.Context, desc ocispec.Descriptor) (ocispec.Descriptor, error) {
	if ref, indexed := chunked.RefOf(desc); indexed {
		claimed, err := index.Describe(fetch.ReaderAt(ctx, c.from.source(desc)), desc.Size)
		if err == nil && claimed.TOCDigest == ref.TOCDigest {
			return relabel(desc, desc.Digest, claimed), c.copyBlob(ctx, desc)
		}
	}
	once, _ := c.layers.LoadOrStore(desc.Digest, sync.OnceValues(func() (convertedLayer, error) { return c.rewriteLayer(ctx, desc) }))
	converted, err := once.(func() (convertedLayer, error))()
	if claimed := desc.Annotations[labels.LabelUncompressed]; err == nil && claimed != "" && claimed != converted.diffID.String() {
		err = fmt.Errorf("its diff ID is %s, but the manifest says %q", converted.diffID, claimed)
	}
	if err != nil {
		return desc, fmt.Errorf("%s: layer %s: %w", c.from.name, desc.Digest, err)
	}
	return relabel(desc, converted.blob, converted.index), nil
}

// rewriteLayer goes through a nameless file, because a push starts with the digest.
func (c *conversion) rewriteLayer(ctx context.Context, desc ocispec.Descriptor) (convertedLayer, error) {
	body, err := c.from.source(desc).ReadRange(ctx, 0, desc.Size)
	if err != nil {
		return convertedLayer{}, err
	}
	defer body.Close()
	spool, err := os.CreateTemp("", "lazylayer-convert-")
	if err != nil {
		return convertedLayer{}, err
	}
	defer spool.Close()
	if err := os.Remove(spool.Name()); err != nil {
		return convertedLayer{}, err
	}
	converted, err := convertLayer(ctx, spool, verified(body, desc), c.options)
	if err != nil {
		return converted, err
	}
	return converted, c.to.push(ctx, relabel(desc, converted.blob, converted.index), false, func() (io.ReadCloser, error) {
		return seekableNopCloser{io.NewSectionReader(spool, 0, converted.index.BlobSize)}, nil
	})
}

// seekableNopCloser lets a push start over, as it must after a challenge.
type seekableNopCloser struct{ io.ReadSeeker }

func (seekableNopCloser) Close() error { return nil }

// relabel describes a layer's new blob, without what described its old format.
func relabel(desc ocispec.Descriptor, blob digest.Digest, ref index.Ref) ocispec.Descriptor {
	annotations := map[string]string{}
	for key, value := range desc.Annotations {
		if !strings.Contains(key, "zstd-chunked") && !strings.Contains(key, "stargz") {
			annotations[key] = value
		}
	}
	maps.Copy(annotations, chunked.Annotations(ref))
	return ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerZstd, Digest: blob, Size: ref.BlobSize, Annotations: annotations}
}

func (c *conversion) cacheConfig(ctx context.Context, desc ocispec.Descriptor, renamed map[digest.Digest]digest.Digest) (ocispec.Descriptor, error) {
	config, err := readJSON[cachetypes.CacheConfig](ctx, c.from, desc)
	if err != nil {
		return desc, err
	}
	for i, layer := range config.Layers {
		config.Layers[i].Blob = cmp.Or(renamed[layer.Blob], layer.Blob)
	}
	return c.pushDocument(ctx, desc, config, false)
}

func (c *conversion) pushDocument(ctx context.Context, desc ocispec.Descriptor, value any, tag bool) (ocispec.Descriptor, error) {
	text, err := json.Marshal(value)
	if err != nil {
		return desc, err
	}
	desc.Digest, desc.Size, desc.Data = digest.FromBytes(text), int64(len(text)), nil
	return desc, c.to.push(ctx, desc, tag, func() (io.ReadCloser, error) { return seekableNopCloser{bytes.NewReader(text)}, nil })
}
