package importer

import (
	"context"
	"errors"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// LoadRef loads a result from the daemon's own cache. If the result depends on lazy layers that the build's client
// cannot reach, a step gets a miss, and an export leaves the result out.
func (m *Importer) LoadRef(ctx context.Context, w worker.Worker, id string, hidden bool) (cache.ImmutableRef, error) {
	if builds.Exporting(ctx) != nil {
		return m.loadForExport(ctx, w, id, hidden)
	}
	ref, err := w.LoadRef(ctx, id, hidden)
	if err == nil && ref != nil && cachemounts.HasLostWrites(ctx, ref) {
		return nil, released(ctx, ref, errors.New("what a step wrote to a cache mount has been lost"))
	}
	if err != nil || hidden { // hidden is only an existence check, and after an error BuildKit forgets the result
		return ref, err
	}
	users := m.Builds.Loading(ctx)
	layers := m.Downloader.UnstoredLayers(ctx, ref)
	err = reachAll(layers, func(desc ocispec.Descriptor) error { return m.reachForStep(ctx, users, desc) })
	if err == nil {
		err = m.Claims.Confirm(ctx, users, ref)
	}
	if err == nil && len(layers) > 0 && builds.WillMount(ctx, users) {
		chain := make(layer.Chain, len(layers))
		for i, described := range layers {
			chain[i] = described.Preferred()
		}
		err = m.Layers.OpenIndexes(ctx, chain)
	}
	if err != nil {
		return nil, released(ctx, ref, missed(ctx, users, err))
	}
	return m.loaded(ctx, users, ref)
}

func (m *Importer) loadForExport(ctx context.Context, w worker.Worker, id string, hidden bool) (cache.ImmutableRef, error) {
	ref, err := w.LoadRef(m.withAllSources(ctx), id, hidden)
	if errors.As(err, new(cache.NeedsRemoteProviderError)) {
		return nil, leftOut(ctx, err)
	} else if err != nil {
		return nil, err
	}
	reach := func(desc ocispec.Descriptor) error { return m.reachForExport(ctx, desc) }
	if err = reachAll(m.Downloader.UnstoredLayers(ctx, ref), reach); err == nil {
		err = m.Claims.Confirm(ctx, []*builds.Build{builds.Exporting(ctx)}, ref)
	}
	if err != nil {
		return nil, leftOut(ctx, released(ctx, ref, err))
	}
	return ref, nil
}

func leftOut(ctx context.Context, cause error) error {
	bklog.G(ctx).Warnf("a step is left out of the export: %v", cause)
	return notFound{cause}
}

func reachAll(layers []locations.Description, reach func(ocispec.Descriptor) error) error {
	var probes errgroup.Group
	for _, described := range layers {
		probes.Go(func() error { return reach(described.Descriptor()) })
	}
	return probes.Wait()
}

func (m *Importer) reachForStep(ctx context.Context, users []*builds.Build, desc ocispec.Descriptor) (err error) {
	if len(users) == 0 {
		return m.Blobs.Reach(ctx, desc.Digest, desc.Size, m.Locations.Get(desc.Digest).LocationsFor(nil))
	}
	for _, build := range users {
		// Other steps share the answer, so it must not depend on this step's cancellation.
		err = build.Check(desc.Digest, func() error { return build.Reach(context.WithoutCancel(ctx), desc.Digest, desc) })
		if err == nil {
			build.Use(m.Blobs.CopyAt(desc, nil))
			return nil
		}
	}
	return err
}

// reachForExport checks that a blob is available. It sends no request for a blob that this build's images or imports
// list.
func (m *Importer) reachForExport(ctx context.Context, desc ocispec.Descriptor) error {
	current := builds.Exporting(ctx)
	return current.Check(desc.Digest, func() error {
		if _, isUsed := current.Find(desc.Digest); isUsed && m.Locations.Get(desc.Digest).Named.After(current.Start) {
			return nil
		}
		return current.Reach(ctx, desc.Digest, desc)
	})
}

// withAllSources lets a mode=max export load every stage. BuildKit's exporter knows the sources of only
// the final result's blobs, and silently drops a stage that has other layers which nothing has read.
func (m *Importer) withAllSources(ctx context.Context) context.Context {
	stock := solver.CacheOptGetterOf(ctx)
	return solver.WithCacheOptGetter(ctx, func(ancestors bool, keys ...any) map[any]any {
		found := map[any]any{}
		if stock != nil {
			found = stock(ancestors, keys...)
		}
		for _, key := range keys {
			if blob, ok := key.(cache.DescHandlerKey); ok && found[key] == nil {
				if handler := m.handlerFor(ctx, digest.Digest(blob)); handler != nil {
					found[key] = handler
				}
			}
		}
		return found
	})
}

// handlerFor returns nil for a blob that may be gone, because a missing blob would fail the whole export.
func (m *Importer) handlerFor(ctx context.Context, blob digest.Digest) *cache.DescHandler {
	if described, ok := m.Locations.Describe(blob); ok && m.reachForExport(ctx, described.Descriptor()) == nil {
		return m.Blobs.Handler(described)
	}
	return nil
}
