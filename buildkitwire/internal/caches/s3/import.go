package s3

import (
	"context"

	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/util/bklog"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches/objects"
)

// BuildKit writes an s3 manifest, so its indexes are in an object beside it.
// That stays true of its blobs when stock BuildKit writes the manifest again.
const indexesSuffix = ".lazylayer-v1"

// readManifestAndIndexes returns an empty config if there is no cache yet. It does without indexes that it cannot read.
func readManifestAndIndexes(ctx context.Context, manifest object) (config cachetypes.CacheConfig, indexes objects.Indexes, err error) {
	var beside errgroup.Group
	beside.Go(func() (err error) {
		indexes, err = readJSON[objects.Indexes](ctx, object{manifest.bucket, manifest.key + indexesSuffix})
		return err
	})
	config, err = readJSON[cachetypes.CacheConfig](ctx, manifest)
	if besideErr := beside.Wait(); besideErr != nil && err == nil {
		bklog.G(ctx).Warnf("the s3 cache's indexes cannot be read, so its layers are streamed: %v", besideErr)
		indexes = nil
	}
	return config, indexes, err
}

func readManifest(ctx context.Context, b *bucket) (objects.Manifest, error) {
	config, indexes, err := readManifestAndIndexes(ctx, object{b, b.manifests[0]})
	return objects.Manifest{CacheConfig: config, Indexes: indexes}, err
}
