package caches

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/s3"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/chunked"
)

// An s3 manifest has no room for annotations, so what they would say is in an object
// beside it. That stays true of its blobs when stock BuildKit writes the manifest again.
const indexesSuffix = ".lazylayer-v1"

// storedIndexes is that object.
type storedIndexes map[digest.Digest]storedIndex

type storedIndex struct {
	TOCDigest digest.Digest `json:"tocDigest"`
	TailSize  int64         `json:"tailSize,omitempty"`
	Profile   fetch.Profile `json:"profile,omitempty"`
}

// ResolveS3Exporter is a remotecache.ResolveCacheExporterFunc.
func (b *Backend) ResolveS3Exporter(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Exporter, error) {
	stock := s3.ResolveCacheExporterFunc()
	return b.exporters(stock, func(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Exporter, error) {
		writer, err := stock(ctx, group, attrs)
		if err != nil {
			return nil, err
		}
		opened, err := openBucket(ctx, attrs)
		return s3Exporter{writer, opened}, err
	})(ctx, group, attrs)
}

type s3Exporter struct {
	remotecache.Exporter
	bucket *bucket
}

func (e s3Exporter) keepAnnotations(ctx context.Context, remotes []*solver.Remote) error {
	indexes := storedIndexes{}
	for _, remote := range remotes {
		for _, desc := range remote.Descriptors {
			if ref, indexed := chunked.RefOf(desc); indexed {
				indexes[desc.Digest] = storedIndex{ref.TOCDigest, ref.TailSize, chunked.ProfileOf(desc)}
			}
		}
	}
	text, err := json.Marshal(indexes)
	for i := 0; err == nil && i < len(e.bucket.manifests); i++ {
		err = object{e.bucket, e.bucket.manifests[i] + indexesSuffix}.write(ctx, text)
	}
	return err
}

// ResolveS3Importer is a remotecache.ResolveCacheImporterFunc.
func (b *Backend) ResolveS3Importer(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Importer, ocispec.Descriptor, error) {
	stock, none, err := s3.ResolveCacheImporterFunc()(ctx, group, attrs)
	if err != nil || b.isOff(ctx) {
		return stock, none, err
	}
	opened, err := openBucket(ctx, attrs)
	if err != nil {
		return nil, none, err
	}
	return b.lazily(s3Importer{opened}, b.inPlace(opened.place())), none, nil
}

type s3Importer struct{ bucket *bucket }

func (i s3Importer) Resolve(ctx context.Context, _ ocispec.Descriptor, id string, w worker.Worker) (solver.CacheManager, error) {
	key := i.bucket.manifests[0]
	var indexes storedIndexes
	var beside errgroup.Group
	beside.Go(func() (err error) {
		indexes, err = readJSON[storedIndexes](ctx, object{i.bucket, key + indexesSuffix})
		return err
	})
	config, err := readJSON[cachetypes.CacheConfig](ctx, object{i.bucket, key})
	if besideErr := beside.Wait(); err != nil {
		return nil, err
	} else if besideErr != nil {
		bklog.G(ctx).Warnf("the s3 cache's layers are streamed: %v", besideErr)
		indexes = nil
	}

	layers, provider := v1.DescriptorProvider{}, placeProvider{i.bucket.place()}
	for _, layer := range config.Layers {
		if layer.Annotations == nil || layer.Annotations.DiffID == "" {
			return nil, fmt.Errorf("s3 object %s gives no diff ID for layer %.100q", key, layer.Blob)
		}
		layers[layer.Blob] = v1.DescriptorProviderPair{Descriptor: indexes.describe(layer), Provider: provider}
	}
	chains := v1.NewCacheChains()
	if err := v1.ParseConfig(config, layers, chains); err != nil {
		return nil, err
	}
	keys, results, err := v1.NewCacheKeyStorage(chains, w)
	if err != nil {
		return nil, err
	}
	return solver.NewCacheManager(ctx, id, keys, results), nil
}

func (indexes storedIndexes) describe(layer cachetypes.CacheLayer) ocispec.Descriptor {
	listed, annotations := layer.Annotations, map[string]string{}
	if stored, ok := indexes[layer.Blob]; ok && stored.TOCDigest.Validate() == nil {
		annotations = chunked.Annotations(index.Ref{TOCDigest: stored.TOCDigest, TailSize: stored.TailSize})
		annotations[chunked.ProfileAnnotation] = string(stored.Profile)
	}
	annotations[labels.LabelUncompressed] = listed.DiffID.String()
	if !listed.CreatedAt.IsZero() {
		annotations["buildkit/createdat"] = listed.CreatedAt.Format(time.RFC3339Nano)
	}
	return ocispec.Descriptor{MediaType: listed.MediaType, Digest: layer.Blob, Size: listed.Size, Annotations: annotations}
}
