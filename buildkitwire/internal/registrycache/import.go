package registrycache

import (
	"context"
	"fmt"
	"sync"

	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/registry"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/progress"
	"github.com/moby/buildkit/worker"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
)

// maxAnticipatedIndexBytes bounds what a build that misses the cache has fetched in vain.
const maxAnticipatedIndexBytes = 8 << 20

type anticipation struct {
	session, ref string
	insecure     bool
}

// Anticipate starts on a cache as soon as a build names it: its manifest, its
// config and the indexes of its longest chain. BuildKit would ask only once the
// frontend has run and the base image is resolved. ctx must end with the build.
func (b *Backend) Anticipate(ctx context.Context, sessionID string, attrs map[string]string) {
	repository, err := parseRepository(attrs)
	if err != nil || b.Layers == nil {
		return // ResolveImporter reports it
	}
	key := anticipation{sessionID, repository.Name.String(), repository.Insecure}
	result := sync.OnceValues(func() (*download, error) { return b.download(ctx, repository, session.NewGroup(sessionID)) })
	if _, known := b.anticipated.LoadOrStore(key, result); known {
		return
	}
	context.AfterFunc(ctx, func() { b.anticipated.Delete(key) })
	go func() {
		cache, err := result()
		if err != nil {
			return
		}
		chain := b.register(cache.longestChain, repository, []string{sessionID})
		var indexBytes int64
		for i, layer := range chain {
			if indexBytes += min(layer.Index.TailSize, maxAnticipatedIndexBytes+1); indexBytes > maxAnticipatedIndexBytes {
				chain = chain[:i]
				break
			}
		}
		_ = b.Layers.OpenIndexes(ctx, chain) // a hit asks again, and reports it
	}()
}

// register notes where the layers are, and returns those that may be mounted:
// the ones below the first that is not a plain tar.
func (b *Backend) register(layers []ocispec.Descriptor, repository blobs.Repository, sessions []string) (chain mountserver.Chain) {
	for i, desc := range layers {
		described, ok := b.Catalog.Add(desc)
		if !ok {
			continue
		}
		b.Catalog.AddOrigin(desc.Digest, repository, sessions)
		if i == len(chain) {
			chain = append(chain, described.Layer(desc.Digest))
		}
	}
	return chain
}

// ResolveImporter is a remotecache.ResolveCacheImporterFunc.
func (b *Backend) ResolveImporter(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Importer, ocispec.Descriptor, error) {
	if b.Layers == nil {
		_ = progress.OneOff(ctx, fmt.Sprintf("lazy layers are off: %v", b.NotLazy))(nil)
		return registry.ResolveCacheImporterFunc(b.Sessions, b.Store, b.Registries.Hosts())(ctx, group, attrs)
	}
	repository, err := parseRepository(attrs)
	if err != nil {
		return nil, ocispec.Descriptor{}, err
	}
	sessions := session.AllSessionIDs(group)
	result := func() (*download, error) { return b.download(ctx, repository, group) }
	for _, id := range sessions {
		if started, ok := b.anticipated.LoadAndDelete(anticipation{id, repository.Name.String(), repository.Insecure}); ok {
			result = started.(func() (*download, error))
		}
	}
	cache, err := result()
	if err != nil {
		return nil, ocispec.Descriptor{}, err
	}
	return importer{b, cache, sessions}, cache.manifest, nil
}

type importer struct {
	backend  *Backend
	cache    *download
	sessions []string
}

func (i importer) Resolve(ctx context.Context, manifest ocispec.Descriptor, id string, w worker.Worker) (solver.CacheManager, error) {
	return remotecache.NewImporter(i.cache).Resolve(ctx, manifest, id, &importingWorker{Worker: chunked.Worker{Worker: w}, importer: i})
}
