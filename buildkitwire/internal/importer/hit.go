package importer

import (
	"context"
	"errors"
	"fmt"

	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// importingWorker intercepts each chain that BuildKit loads for a hit on one cache.
type importingWorker struct {
	compat.Worker
	importer *Importer
	builds   []*builds.Build
	cache    importedCache
	// loaded remembers the chains already loaded, so that BuildKit need not record their layers again for the export.
	loaded syncmap.Map[digest.Digest, loadedChain] // by chainKey
	// failedCopies has the listed blobs whose indexed copies were part of a chain that could not be loaded.
	failedCopies syncmap.Map[digest.Digest, struct{}]
}

type loadedChain struct {
	id       string
	handlers cache.DescHandlers
}

// FromRemote is the last point at which a missing blob can become a cache miss.
func (w *importingWorker) FromRemote(ctx context.Context, listed *solver.Remote) (cache.ImmutableRef, error) {
	indexed := w.withIndexedCopies(ctx, listed)
	ref, err := w.load(ctx, indexed)
	if err != nil && indexed != listed && ctx.Err() == nil { // stock would still have a hit
		bklog.G(ctx).Warnf("a hit's indexed copies cannot be used, so its layers are streamed: %v", err)
		for _, desc := range listed.Descriptors {
			w.failedCopies.Store(desc.Digest, struct{}{})
		}
		ref, err = w.load(ctx, listed)
	}
	if errors.As(err, new(unavailable)) {
		return nil, missed(ctx, w.builds, err)
	} else if err != nil {
		return nil, err
	}
	return w.importer.loaded(ctx, w.builds, ref)
}

// loaded reports a hit's result to the worker, and returns it. If that fails, it releases the result and reports a
// miss.
func (m *Importer) loaded(ctx context.Context, users []*builds.Build, ref cache.ImmutableRef) (cache.ImmutableRef, error) {
	if builds.Exporting(ctx) != nil {
		return ref, nil
	}
	err := m.Mounts.CheckHit(ctx, users, compat.StepOf(ctx))
	if err == nil && m.Layers != nil {
		err = m.Layers.Loaded(ctx, ref, builds.SessionsOf(users))
	}
	if err != nil {
		return nil, released(ctx, ref, missed(ctx, users, err))
	}
	return ref, nil
}

// released releases a result that cannot be used, and returns the cause.
func released(ctx context.Context, ref cache.ImmutableRef, cause error) error {
	return errors.Join(cause, ref.Release(context.WithoutCancel(ctx)))
}

// unavailable is the error of a chain that has a missing blob or a corrupt index.
type unavailable struct{ error }

func (e unavailable) Unwrap() error { return e.error }

// load verifies the chain while BuildKit records its layers.
func (w *importingWorker) load(ctx context.Context, listed *solver.Remote) (cache.ImmutableRef, error) {
	key := chainKey(listed.Descriptors)
	if loaded, ok := w.loaded.Load(key); ok {
		if ref, err := w.CacheManager().Get(ctx, loaded.id, nil, loaded.handlers); err == nil { // else it was pruned
			return ref, nil
		}
	}
	held, reused := w.asHeld(ctx, listed)
	remote := w.importer.Blobs.ForImport(held)
	copies := w.cache.copiesOf(held)
	for _, build := range w.builds {
		build.Use(copies...)
	}
	var chain layer.Chain
	if location := w.cache.location; location != nil {
		chain = w.importer.register(listed.Descriptors, *location)
		for i := reused; i < len(remote.Descriptors); i++ {
			remote.Descriptors[i] = chunked.WithTOCDigest(remote.Descriptors[i])
		}
	}
	var check errgroup.Group
	check.Go(func() error { return w.verify(ctx, chain) })
	ref, err := w.Worker.FromRemote(ctx, remote)
	if checkErr := check.Wait(); err != nil {
		return nil, err
	} else if checkErr != nil {
		return nil, released(ctx, ref, unavailable{checkErr})
	}
	w.remember(ref, remote.Descriptors, key)
	w.noteOriginals(ctx, listed.Descriptors)
	if w.cache.isOnClient() {
		for _, desc := range remote.Descriptors { // stock downloads these at the hit, used or not
			w.importer.Locations.MarkDeferred(desc.Digest)
		}
	}
	return ref, nil
}

// register notes where the layers are. It returns the layers that can be mounted, which are those below the first layer
// that is not a plain tar.
func (m *Importer) register(layers []ocispec.Descriptor, location locations.Location) (chain layer.Chain) {
	isMountable := true
	for _, desc := range layers {
		described, ok := m.Locations.Add(desc)
		if !ok {
			isMountable = isMountable && desc.Size == 0
			continue
		}
		m.Locations.AddLocation(desc.Digest, location)
		if isMountable {
			chain = append(chain, described.Preferred())
		}
	}
	return chain
}

// missed reports a hit that cannot be used. It returns a "not found" error, because an export skips a result with that
// error and fails on any other.
func missed(ctx context.Context, users []*builds.Build, cause error) error {
	err := fmt.Errorf("%s%w", builds.MissPrefix, cause)
	bklog.G(ctx).Warn(err)
	for _, build := range users {
		build.Missed(compat.StepOf(ctx), cause)
	}
	return notFound{err}
}

type notFound struct{ error }

func (e notFound) Unwrap() []error { return []error{e.error, errdefs.ErrNotFound} }

// noteOriginals saves each layer's original for later builds, which may get these layers without importing the cache.
func (w *importingWorker) noteOriginals(ctx context.Context, layers []ocispec.Descriptor) {
	for _, desc := range layers {
		if original, ok := w.cache.Original(ctx, desc); ok && chunked.IsZstd(desc) {
			w.importer.Locations.SetOriginal(desc.Digest, &original.Descriptor)
		} else {
			w.importer.Locations.SetOriginal(desc.Digest, nil)
		}
	}
}

// verify checks that each blob exists, without downloading it. It opens the indexes only if the chain will be mounted.
func (w *importingWorker) verify(ctx context.Context, chain layer.Chain) error {
	if len(chain) == 0 {
		return nil
	}
	m, willMount := w.importer, builds.WillMount(ctx, w.builds)
	group, ctx := errgroup.WithContext(ctx)
	if willMount {
		group.Go(func() error { return m.Layers.OpenIndexes(ctx, chain) })
	}
	for _, l := range chain {
		if l.IsStreamed() || !willMount {
			group.Go(func() error { return m.probe(ctx, w.builds, l.Blob) })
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
