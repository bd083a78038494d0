package s3

import (
	"context"
	"fmt"

	"github.com/containerd/containerd/v2/core/content"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/worker"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
)

// readManifestAndIndexes returns an empty config if there is no cache yet. It does without indexes that it cannot read.
func readManifestAndIndexes(ctx context.Context, manifest object) (config cachetypes.CacheConfig, indexes storedIndexes, err error) {
	var beside errgroup.Group
	beside.Go(func() (err error) {
		indexes, err = readJSON[storedIndexes](ctx, object{manifest.bucket, manifest.key + indexesSuffix})
		return err
	})
	config, err = readJSON[cachetypes.CacheConfig](ctx, manifest)
	if besideErr := beside.Wait(); besideErr != nil && err == nil {
		bklog.G(ctx).Warnf("the s3 cache's indexes cannot be read, so its layers are streamed: %v", besideErr)
		indexes = nil
	}
	return config, indexes, err
}

func readManifest(ctx context.Context, b *bucket, provider content.Provider) (cachetypes.CacheConfig, v1.DescriptorProvider, error) {
	key := b.manifests[0]
	config, indexes, err := readManifestAndIndexes(ctx, object{b, key})
	if err != nil {
		return config, nil, err
	}
	layers := v1.DescriptorProvider{}
	for _, listed := range config.Layers {
		if listed.Annotations == nil || listed.Annotations.DiffID == "" {
			return config, nil, fmt.Errorf("s3 object %s gives no diff ID for layer %.100q", key, listed.Blob)
		}
		layers[listed.Blob] = v1.DescriptorProviderPair{Descriptor: indexes.describe(listed), Provider: provider}
	}
	return config, layers, nil
}

// importer makes no request.
type importer struct {
	config cachetypes.CacheConfig
	layers v1.DescriptorProvider
}

func (i importer) Resolve(ctx context.Context, _ ocispec.Descriptor, id string, w worker.Worker) (solver.CacheManager, error) {
	chains := v1.NewCacheChains()
	if err := v1.ParseConfig(i.config, i.layers, chains); err != nil {
		return nil, err
	}
	keys, results, err := v1.NewCacheKeyStorage(chains, w)
	if err != nil {
		return nil, err
	}
	return solver.NewCacheManager(ctx, id, keys, results), nil
}
