package caches

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/manifests"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/syncmap"
)

// origin tells the catalog where one cache's blobs are.
type origin func(blob digest.Digest)

func (b *Backend) inRepository(repository blobs.Repository, sessions []string) origin {
	return func(blob digest.Digest) { b.Catalog.AddOrigin(blob, repository, sessions) }
}

func (b *Backend) inPlace(place blobs.Place) origin {
	return func(blob digest.Digest) { b.Catalog.AddPlace(blob, place) }
}

// register notes where the layers are, and returns those that may be mounted:
// the ones below the first that is not a plain tar.
func (b *Backend) register(layers []ocispec.Descriptor, note origin) (chain mountserver.Chain) {
	for i, desc := range layers {
		described, ok := b.Catalog.Add(desc)
		if !ok {
			continue
		}
		note(desc.Digest)
		if i == len(chain) {
			chain = append(chain, described.Layer(desc.Digest))
		}
	}
	return chain
}

// importer has the one inside load its hits through an importingWorker.
type importer struct {
	inside  remotecache.Importer
	backend *Backend
	origin  origin // nil if its layers cannot be lazy
	builds  []*builds.Build
}

// Importer lets the builds that use one of the importers know its layers.
func (b *Backend) Importer(resolve remotecache.ResolveCacheImporterFunc) remotecache.ResolveCacheImporterFunc {
	return func(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Importer, ocispec.Descriptor, error) {
		resolved, manifest, err := resolve(ctx, group, attrs)
		if err != nil {
			return nil, manifest, err
		}
		i, isLazy := resolved.(importer)
		if !isLazy {
			i = importer{inside: resolved, backend: b}
		}
		i.builds = b.Builds.Of(session.AllSessionIDs(group))
		return i, manifest, nil
	}
}

func (b *Backend) lazily(inside remotecache.Importer, where origin) importer {
	return importer{inside: inside, backend: b, origin: where}
}

func (i importer) Resolve(ctx context.Context, manifest ocispec.Descriptor, id string, w worker.Worker) (solver.CacheManager, error) {
	records, err := i.inside.Resolve(ctx, manifest, id, &importingWorker{Worker: chunked.Worker{Worker: w}, importer: i})
	if err != nil {
		return nil, err
	}
	for _, build := range i.builds {
		build.Import(importedCache{records})
	}
	return records, nil
}

// importingWorker sees each chain of one cache at the moment of a hit.
type importingWorker struct {
	// Embedding the worker.Worker interface would hide the GetRemotes hook.
	chunked.Worker
	importer importer
	// loaded spares BuildKit from recording a chain again, layer by layer, for the export.
	loaded syncmap.Map[digest.Digest, loadedChain] // by chainKey
	found  syncmap.Map[digest.Digest, struct{}]    // blobs that a probe has found
}

type loadedChain struct {
	id       string
	handlers cache.DescHandlers
}

// FromRemote verifies the chain's indexes while BuildKit records its layers.
// This is the last point at which a missing blob can become a cache miss.
func (w *importingWorker) FromRemote(ctx context.Context, remote *solver.Remote) (cache.ImmutableRef, error) {
	if isLookup(ctx) {
		return nil, foundRemote{remote}
	}
	for _, build := range w.importer.builds {
		for _, desc := range remote.Descriptors {
			build.Use(builds.Blob{Descriptor: desc, Provider: remote.Provider})
		}
	}
	var chain mountserver.Chain
	if w.importer.origin != nil {
		chain = w.importer.backend.register(remote.Descriptors, w.importer.origin)
	}
	if len(chain) == 0 {
		return w.Worker.FromRemote(ctx, remote)
	}
	remote = &solver.Remote{Descriptors: slices.Clone(remote.Descriptors), Provider: remote.Provider}
	for i, desc := range remote.Descriptors {
		remote.Descriptors[i] = chunked.WithTOCDigest(desc)
	}
	key := chainKey(remote.Descriptors)
	if loaded, ok := w.loaded.Load(key); ok {
		if ref, err := w.CacheManager().Get(ctx, loaded.id, nil, loaded.handlers); err == nil { // else it was pruned
			return ref, nil
		}
	}

	opened := make(chan error, 1)
	go func() { opened <- w.verify(ctx, chain) }()
	ref, err := w.Worker.FromRemote(ctx, remote)
	if err != nil {
		return nil, err
	}
	if err := <-opened; err != nil {
		err = fmt.Errorf("the cache cannot be used for this step: %w", err)
		bklog.G(ctx).Warn(err)
		for _, build := range w.importer.builds {
			build.Missed(err.Error())
		}
		return nil, errors.Join(err, ref.Release(context.WithoutCancel(ctx)))
	}
	w.remember(ref, remote.Descriptors, key)
	return ref, nil
}

// verify makes sure that each blob is there, without downloading any.
func (w *importingWorker) verify(ctx context.Context, chain mountserver.Chain) error {
	b := w.importer.backend
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return b.Layers.OpenIndexes(ctx, chain) })
	for _, layer := range chain {
		if _, found := w.found.Load(layer.Blob); layer.IsStreamed() && !found {
			group.Go(func() error {
				if err := fetch.Probe(ctx, b.Catalog.Source(layer.Blob), layer.Index.BlobSize); err != nil {
					return fmt.Errorf("layer %s: %w", layer.Blob, err)
				}
				w.found.Store(layer.Blob, struct{}{})
				return nil
			})
		}
	}
	return group.Wait()
}

func (w *importingWorker) remember(ref cache.ImmutableRef, descs []ocispec.Descriptor, key digest.Digest) {
	handlers := cache.DescHandlers{}
	for _, desc := range descs {
		handlers[desc.Digest] = ref.DescHandler(desc.Digest)
	}
	w.loaded.Store(key, loadedChain{ref.ID(), handlers})
}

func chainKey(descs []ocispec.Descriptor) digest.Digest {
	key := digest.SHA256.Digester()
	for _, desc := range descs {
		ref, _ := chunked.RefOf(desc)
		fmt.Fprintf(key.Hash(), "%q %q %q\n", desc.Digest, ref.TOCDigest, manifests.DiffID(desc))
	}
	return key.Digest()
}
