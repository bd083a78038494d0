package registrycache

import (
	"context"
	"errors"
	"fmt"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/registry"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/progress"
	"github.com/moby/buildkit/worker"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
)

// ResolveImporter is a remotecache.ResolveCacheImporterFunc.
func (b *Backend) ResolveImporter(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Importer, ocispec.Descriptor, error) {
	repository, err := parseRepository(attrs)
	if err != nil {
		return nil, ocispec.Descriptor{}, err
	}
	stock, manifest, err := registry.ResolveCacheImporterFunc(b.Sessions, b.Store, b.Registries.Hosts())(ctx, group, attrs)
	if err != nil {
		return nil, ocispec.Descriptor{}, err
	}
	return &importer{stock, b, repository, group}, manifest, nil
}

type importer struct {
	stock      remotecache.Importer
	backend    *Backend
	repository blobs.Repository
	group      session.Group
}

func (i *importer) Resolve(ctx context.Context, manifest ocispec.Descriptor, id string, w worker.Worker) (solver.CacheManager, error) {
	if reason := i.backend.NotLazy; reason != nil {
		_ = progress.OneOff(ctx, fmt.Sprintf("lazy layers are off: %v", reason))(nil)
	}
	return i.stock.Resolve(ctx, manifest, id, importingWorker{w, i})
}

// importingWorker sees each chain of layers at the moment of a cache hit.
type importingWorker struct {
	worker.Worker
	*importer
}

// FromRemote verifies the chain's indexes while BuildKit records its layers.
// This is the last point at which a missing blob can become a cache miss.
func (w importingWorker) FromRemote(ctx context.Context, remote *solver.Remote) (cache.ImmutableRef, error) {
	var chain mountserver.Chain
	sessions := session.AllSessionIDs(w.group)
	for i, desc := range remote.Descriptors {
		ref, indexed := w.backend.Catalog.Add(desc)
		if !indexed {
			continue
		}
		w.backend.Catalog.AddOrigin(desc.Digest, w.repository, sessions)
		if i == len(chain) {
			chain = append(chain, mountserver.Layer{Blob: desc.Digest, Index: ref})
		}
	}
	if len(chain) == 0 || w.backend.OpenChain == nil {
		return w.Worker.FromRemote(ctx, remote)
	}

	opened := make(chan error, 1)
	go func() { opened <- w.backend.OpenChain(ctx, chain) }()
	ref, err := w.Worker.FromRemote(ctx, remote)
	if err != nil {
		return nil, err
	}
	if err := <-opened; err != nil {
		err = fmt.Errorf("the cache cannot be used for this step: %w", err)
		bklog.G(ctx).Warn(err)
		return nil, errors.Join(err, ref.Release(context.WithoutCancel(ctx)))
	}
	return ref, nil
}
