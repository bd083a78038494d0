package images

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/distribution/reference"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/util/attestation"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/oci/stores"
	"github.com/lazylayer/lazylayer/internal/steplist"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// conversion copies one image or cache, from its leaves up.
type conversion struct {
	from, to stores.Store
	options  ConvertOptions

	// earlier holds, by diff ID, the layers that dest's tag pointed to before this conversion.
	earlier map[digest.Digest]ocispec.Descriptor
	// originals holds the source's blobs that stay unconverted, because the cache has the same layers with an index.
	originals map[digest.Digest]bool
	slots     *semaphore.Weighted
	blobs     syncmap.Map[digest.Digest, func() (convertedLayer, error)] // so that each is done once
	renamed   syncmap.Map[digest.Digest, ocispec.Descriptor]             // new descriptors, by old digest
	manifests atomic.Int64
}

// document is a manifest or a config as raw JSON fields, so that unknown fields are preserved.
type document map[string]json.RawMessage

func (d document) set(key string, value any) (err error) {
	d[key], err = json.Marshal(value)
	return err
}

func convertManifests(ctx context.Context, source, dest string, options ConvertOptions) (_ digest.Digest, err error) {
	c := conversion{options: options, slots: semaphore.NewWeighted(parallelLayers)}
	if c.from, err = openStore(source); err != nil {
		return "", err
	}
	if c.to, err = openStore(dest); err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, c.to.Close()) }()
	top, err := c.from.Resolve(ctx)
	if err != nil {
		return "", err
	}
	if !manifests.Is(top) {
		return "", fmt.Errorf("%s is of type %.100q, and neither an image nor a cache", c.from, top.MediaType)
	}
	if err := c.settleTag(); err != nil {
		return "", err
	}
	c.survey(ctx)
	converted, text, err := c.manifest(ctx, top)
	if err != nil {
		return "", err
	}
	return converted.Digest, c.to.Tag(ctx, converted, text)
}

// settleTag checks and completes the destination's tag. A layout without a tag gets the source layout's tag, so that a
// layout can be converted in place.
func (c *conversion) settleTag() error {
	switch to := c.to.(type) {
	case *stores.Repository:
		if _, pinned := to.Name.(reference.Digested); pinned {
			return fmt.Errorf("%s has a digest, which conversion changes: give it a tag", to)
		}
	case *stores.Layout:
		if from, ok := c.from.(*stores.Layout); ok {
			to.Name = cmp.Or(to.Name, from.Name)
		}
		to.Name = cmp.Or(to.Name, stores.DefaultTag)
	}
	return nil
}

// manifest stores everything that a manifest lists, and returns the new manifest. The new manifest uses OCI media
// types, because Docker has no standard media type for zstd.
func (c *conversion) manifest(ctx context.Context, desc ocispec.Descriptor) (ocispec.Descriptor, []byte, error) {
	if c.manifests.Add(1) > stores.MaxManifests {
		return desc, nil, fmt.Errorf("%s has more than %d manifests", c.from, stores.MaxManifests)
	}
	text, err := stores.ReadJSON[json.RawMessage](ctx, c.from, desc)
	if err != nil {
		return desc, nil, err
	}
	var fields document
	var m manifests.Manifest
	if err := errors.Join(json.Unmarshal(text, &fields), json.Unmarshal(text, &m)); err != nil || fields == nil {
		return desc, nil, errors.Join(fmt.Errorf("%s: manifest %s is not valid", c.from, desc.Digest), err)
	}
	if images.IsIndexType(desc.MediaType) {
		desc.MediaType, err = ocispec.MediaTypeImageIndex, c.index(ctx, &m, fields)
	} else {
		desc.MediaType, err = ocispec.MediaTypeImageManifest, c.image(ctx, &m, fields)
	}
	if err != nil {
		return desc, nil, err
	}
	if m.Subject != nil {
		if to, ok := c.renamed.Load(m.Subject.Digest); ok {
			err = fields.set("subject", ocispec.Descriptor{MediaType: to.MediaType, Digest: to.Digest, Size: to.Size})
		}
	}
	if err := errors.Join(err, fields.set("mediaType", desc.MediaType)); err != nil {
		return desc, nil, err
	}
	return encode(desc, fields)
}

func (c *conversion) index(ctx context.Context, m *manifests.Manifest, fields document) error {
	_, isCache := m.CacheConfig()
	children, err := c.children(ctx, m.Manifests, nil, isCache)
	return errors.Join(err, fields.set("manifests", children))
}

func (c *conversion) image(ctx context.Context, m *manifests.Manifest, fields document) error {
	var diffIDs []digest.Digest
	if images.IsConfigType(m.Config.MediaType) {
		config, err := stores.ReadJSON[ocispec.Image](ctx, c.from, m.Config)
		if err != nil {
			return err
		}
		if len(config.RootFS.DiffIDs) == len(m.Layers) {
			diffIDs = config.RootFS.DiffIDs
		}
	}
	children, err := c.children(ctx, append(m.Layers, m.Config), diffIDs, manifests.IsCacheConfig(m.Config))
	if err != nil {
		return err
	}
	return errors.Join(fields.set("layers", children[:len(m.Layers)]), fields.set("config", children[len(m.Layers)]))
}

// children converts a manifest's children. A cache's config and attestations go last, because they refer to their
// siblings by digest.
func (c *conversion) children(
	ctx context.Context, before []ocispec.Descriptor, diffIDs []digest.Digest, inCache bool,
) ([]ocispec.Descriptor, error) {
	after := slices.Clone(before)
	for _, last := range []bool{false, true} {
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(parallelRequests)
		for i, desc := range before {
			if (manifests.IsCacheConfig(desc) || manifests.AttestedBy(desc) != "") != last {
				continue
			}
			diffID := manifests.DiffID(desc)
			if i < len(diffIDs) {
				diffID = diffIDs[i]
			}
			group.Go(func() (err error) {
				after[i], err = c.child(ctx, listedBlob{desc, diffID, inCache})
				if err == nil {
					c.renamed.Store(desc.Digest, after[i])
				}
				return err
			})
		}
		if err := group.Wait(); err != nil {
			return nil, err
		}
	}
	return after, nil
}

func (c *conversion) child(ctx context.Context, listed listedBlob) (ocispec.Descriptor, error) {
	desc := listed.Descriptor
	if err := desc.Digest.Validate(); err != nil {
		return desc, fmt.Errorf("%s lists %.100q: %w", c.from, desc.Digest, err)
	}
	var text []byte
	var err error
	switch {
	case manifests.Is(desc):
		if image, ok := c.renamed.Load(manifests.AttestedBy(desc)); ok {
			desc.Annotations[attestation.DockerAnnotationReferenceDigest] = image.Digest.String()
		}
		desc, text, err = c.manifest(ctx, desc)
	case manifests.IsCacheConfig(desc):
		desc, text, err = c.cacheConfig(ctx, desc)
	case images.IsNonDistributable(desc.MediaType):
		return desc, nil
	case manifests.IsTar(desc):
		return c.layer(ctx, listed)
	case desc.MediaType == images.MediaTypeDockerSchema2Config:
		desc.MediaType = ocispec.MediaTypeImageConfig
		fallthrough
	default:
		return desc, c.copyBlob(ctx, desc)
	}
	if err != nil {
		return desc, err
	}
	return desc, c.to.Put(ctx, desc, stores.Reopener(bytes.NewReader(text), desc.Size))
}

func (c *conversion) cacheConfig(ctx context.Context, desc ocispec.Descriptor) (ocispec.Descriptor, []byte, error) {
	config, err := stores.ReadJSON[cachetypes.CacheConfig](ctx, c.from, desc)
	if err != nil {
		return desc, nil, err
	}
	for i, layer := range config.Layers {
		if converted, ok := c.renamed.Load(layer.Blob); ok {
			config.Layers[i].Blob = converted.Digest
		}
	}
	for _, selector := range steplist.SelectorsIn(&config) {
		*selector = steplist.Reencode(*selector)
	}
	return encode(desc, config)
}

func encode(desc ocispec.Descriptor, value any) (ocispec.Descriptor, []byte, error) {
	text, err := json.Marshal(value)
	desc.Digest, desc.Size, desc.Data = digest.FromBytes(text), int64(len(text)), nil
	return desc, text, err
}
