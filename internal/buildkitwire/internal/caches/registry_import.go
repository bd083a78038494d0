package caches

import (
	"context"
	"sync"

	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/registry"
	"github.com/moby/buildkit/session"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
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
		return // ResolveRegistryImporter reports it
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
		chain := b.register(cache.longestChain, b.inRepository(repository, []string{sessionID}))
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

// ResolveRegistryImporter is a remotecache.ResolveCacheImporterFunc.
func (b *Backend) ResolveRegistryImporter(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Importer, ocispec.Descriptor, error) {
	if b.isOff(ctx) {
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
			result = started
		}
	}
	cache, err := result()
	if err != nil {
		return nil, ocispec.Descriptor{}, err
	}
	return b.lazily(remotecache.NewImporter(cache), b.inRepository(repository, sessions)), cache.manifest, nil
}
