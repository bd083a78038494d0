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

// readManifest returns an empty one if there is no cache yet. It does without indexes that it cannot read.
func readManifest(ctx context.Context, stored object) (manifest objects.Manifest, err error) {
	var beside errgroup.Group
	beside.Go(func() (err error) {
		manifest.Indexes, err = readJSON[objects.Indexes](ctx, object{stored.bucket, stored.key + indexesSuffix})
		return err
	})
	manifest.CacheConfig, err = readJSON[cachetypes.CacheConfig](ctx, stored)
	if besideErr := beside.Wait(); besideErr != nil && err == nil {
		bklog.G(ctx).Warnf("the s3 cache's indexes cannot be read, so its layers are streamed: %v", besideErr)
		manifest.Indexes = nil
	}
	return manifest, err
}
