package s3

import (
	"context"

	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/util/bklog"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches/objects"
)

// indexesSuffix names the object that holds a manifest's indexes. They need a separate object because BuildKit writes
// the s3 manifest itself. The indexes stay valid for their blobs when stock BuildKit rewrites the manifest.
const indexesSuffix = ".lazylayer-v1"

// readManifest reads a manifest and its indexes. It returns an empty manifest if there is no cache yet, and omits
// indexes that it cannot read.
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
