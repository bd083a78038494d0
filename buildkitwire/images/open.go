package images

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/platforms"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/manifests"
	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
)

const convertFirst = "run `lazylayerd convert` on it first"

// Root is the merged filesystem of a source.
type Root struct {
	Tree    *fs.Tree
	closers []io.Closer
}

// Close ends the requests and closes the files behind the tree.
func (r *Root) Close() (err error) {
	for _, closer := range slices.Backward(r.closers) {
		err = errors.Join(err, closer.Close())
	}
	return err
}

// Open fetches the indexes of a layer file, of an image for this platform, or
// of a cache's longest chain. File contents come later, through cache.
func Open(ctx context.Context, source string, cache *fetch.Cache) (*Root, error) {
	root := &Root{}
	open := root.openReference
	if isFile(source) {
		open = root.openFile
	}
	layers, err := open(ctx, source, cache)
	for _, layer := range layers {
		if layer != nil {
			root.closers = append(root.closers, layer)
		}
	}
	if err == nil {
		root.Tree, err = fs.Merge(layers)
	}
	if err != nil {
		return nil, errors.Join(err, root.Close())
	}
	return root, nil
}

func (r *Root) openFile(ctx context.Context, path string, cache *fetch.Cache) ([]*fs.Layer, error) {
	file, size, err := openLayerFile(path)
	if err != nil {
		return nil, err
	}
	r.closers = append(r.closers, file)
	ref, err := index.Describe(file, size)
	if errors.Is(err, index.ErrUnsupported) {
		return nil, fmt.Errorf("%s %w; if it is a layer, %s", path, err, convertFirst)
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	layer, err := fs.OpenLayer(ctx, path, fetch.File(file), ref, cache)
	return []*fs.Layer{layer}, err
}

func (*Root) openReference(ctx context.Context, location string, cache *fetch.Cache) ([]*fs.Layer, error) {
	from, err := openRepository(location)
	if err != nil {
		return nil, err
	}
	top, err := from.resolve(ctx)
	if err != nil {
		return nil, err
	}
	chain, err := from.chainOf(ctx, top)
	if err != nil {
		return nil, err
	}
	layers := make([]*fs.Layer, len(chain))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for i, desc := range chain {
		group.Go(func() (err error) {
			ref, indexed := chunked.RefOf(desc)
			if !indexed {
				return fmt.Errorf("%s: layer %q has no zstd:chunked index; %s", from.name, desc.Digest, convertFirst)
			}
			if err := desc.Digest.Validate(); err != nil {
				return fmt.Errorf("%s: layer %q: %w", from.name, desc.Digest, err)
			}
			layers[i], err = fs.OpenLayer(ctx, desc.Digest.String(), from.source(desc), ref, cache)
			return err
		})
	}
	return layers, group.Wait()
}

func isManifest(desc ocispec.Descriptor) bool {
	return images.IsManifestType(desc.MediaType) || images.IsIndexType(desc.MediaType)
}

func (r *repository) chainOf(ctx context.Context, desc ocispec.Descriptor) ([]ocispec.Descriptor, error) {
	if !isManifest(desc) {
		return nil, fmt.Errorf("%s is of type %q, and neither an image nor a cache", r.name, desc.MediaType)
	}
	m, err := readJSON[manifests.Manifest](ctx, r, desc)
	if err != nil {
		return nil, err
	}
	if configDesc, isCache := m.CacheConfig(); isCache {
		config, err := readJSON[cachetypes.CacheConfig](ctx, r, configDesc)
		if err != nil {
			return nil, err
		}
		return m.LongestChain(&config)
	}
	if !images.IsIndexType(desc.MediaType) {
		return m.Layers, nil
	}
	var best *ocispec.Descriptor
	host := platforms.Default()
	for i, candidate := range m.Manifests {
		if candidate.Platform != nil && !host.Match(*candidate.Platform) {
			continue
		}
		if best == nil || candidate.Platform != nil && (best.Platform == nil || host.Less(*candidate.Platform, *best.Platform)) {
			best = &m.Manifests[i]
		}
	}
	if best == nil {
		return nil, fmt.Errorf("%s has no image for %s", r.name, platforms.DefaultString())
	}
	return r.chainOf(ctx, *best)
}
