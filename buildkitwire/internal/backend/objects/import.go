package objects

import (
	"context"
	"fmt"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/errdefs"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/progress"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// importer gives BuildKit the manifests that have been read. It makes no request.
type importer struct {
	manifests []Manifest
	provider  content.Provider
	// presence is nil for s3, as in stock. It is also nil if layers are lazy, because a hit then checks its own blobs.
	presence *presence
}

// Resolve implements remotecache.Importer.
func (i importer) Resolve(ctx context.Context, _ ocispec.Descriptor, id string, w worker.Worker) (solver.CacheManager, error) {
	var parts []solver.CacheManager
	for _, manifest := range i.manifests {
		if manifest.Note != "" {
			_ = progress.OneOff(ctx, manifest.Note)(nil)
		}
		chains, err := i.chainsOf(manifest)
		if err != nil {
			return nil, err
		}
		keys, results, err := v1.NewCacheKeyStorage(chains, w)
		if err != nil {
			return nil, err
		}
		parts = append(parts, solver.NewCacheManager(ctx, id, keys, results))
	}
	return solver.NewCombinedCacheManager(parts, nil), nil
}

func (i importer) chainsOf(manifest Manifest) (*v1.CacheChains, error) {
	listed, err := manifest.descriptors()
	if err != nil {
		return nil, err
	}
	layers := v1.DescriptorProvider{}
	for _, desc := range listed {
		pair := v1.DescriptorProviderPair{Descriptor: desc, Provider: i.provider}
		if i.presence != nil {
			pair.InfoProvider = presentBlob{i.presence, desc.Size}
		}
		layers[desc.Digest] = pair
	}
	chains := v1.NewCacheChains()
	return chains, v1.ParseConfig(manifest.CacheConfig, layers, chains)
}

// presence remembers the blobs that a store has been found to have.
type presence struct {
	store backend.Store
	found syncmap.Map[digest.Digest, struct{}]
}

// presentBlob lets BuildKit detect a missing blob early enough to treat the hit as a cache miss.
type presentBlob struct {
	*presence
	size int64
}

func (b presentBlob) Info(ctx context.Context, blob digest.Digest) (content.Info, error) {
	if _, ok := b.found.Load(blob); !ok {
		if isThere, err := b.store.Has(ctx, ocispec.Descriptor{Digest: blob}); err != nil {
			return content.Info{}, err
		} else if !isThere {
			return content.Info{}, fmt.Errorf("blob %s: %w", blob, errdefs.ErrNotFound)
		}
		b.found.Store(blob, struct{}{})
	}
	return content.Info{Digest: blob, Size: b.size}, nil
}
