package hooks

import (
	"context"
	"errors"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/source"
	"github.com/moby/buildkit/source/local"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/compat"
)

func (h *Hooks) wrapSources() error {
	w := h.stock
	contexts, err := local.NewSource(local.Opt{CacheAccessor: w.CacheMgr}) // the worker does not expose its own
	if err != nil {
		return err
	}
	sources := []source.Source{w.ImageSource, w.OCILayoutSource, contexts, w.HTTPSource}
	if w.GitSource != nil {
		sources = append(sources, w.GitSource)
	}
	for _, stock := range sources {
		w.SourceManager.Register(hookedSource{stock, h})
	}
	return nil
}

type hookedSource struct {
	source.Source
	hooks *Hooks
}

func (s hookedSource) Resolve(ctx context.Context, id source.Identifier, sessions *session.Manager, v solver.Vertex) (
	source.SourceInstance, error,
) {
	instance, err := s.Source.Resolve(ctx, id, sessions, v)
	if err != nil || v == nil {
		return instance, err
	}
	return &sourceInstance{SourceInstance: instance, hooks: s.hooks, vertex: v.Digest(), image: compat.ImageSourceOf(id)}, nil
}

type sourceInstance struct {
	source.SourceInstance
	hooks  *Hooks
	vertex digest.Digest
	image  *compat.ImageSource // nil for any other source
	// layers are those of an image in a registry. BuildKit asks for the snapshot only after the key.
	layers []ocispec.Descriptor
}

// CacheKey lists the source. BuildKit asks for every source's key, even if a hit then makes the source unnecessary.
func (i *sourceInstance) CacheKey(ctx context.Context, job solver.JobContext, index int) (
	key, pin string, options solver.CacheOpts, done bool, err error,
) {
	key, pin, options, done, err = i.SourceInstance.CacheKey(ctx, job, index)
	if err != nil || job == nil || index > 0 {
		return key, pin, options, done, err
	}
	found := builds.Source{Vertex: i.vertex, Key: key, Pin: pin, Users: job.Session()}
	if !done { // only an image has a second key, and it needs no further request
		found.Key, _, _, _, err = i.SourceInstance.CacheKey(ctx, job, 1)
		if err != nil {
			return key, pin, options, done, err
		}
	}
	if i.image != nil {
		found.Image = i.image.Resolved(ctx, i.hooks.stock.ContentStore(), pin, options)
		if i.image.IsInRegistry {
			i.layers = found.Image.Layers
		}
		options = builds.WithUsers(options, job)
		if i.image.Is32Bit {
			builds.Mark32Bit(options)
		}
	}
	return key, pin, options, done, job.Cleanup(i.hooks.Builds.AddSource(found))
}

func (i *sourceInstance) Snapshot(ctx context.Context, job solver.JobContext) (cache.ImmutableRef, error) {
	pull := func(lowest cache.ImmutableRef) (cache.ImmutableRef, error) {
		return i.SourceInstance.Snapshot(lazyworker.WithLowestLayers(ctx, lowest), job)
	}
	var users []*builds.Build
	if job != nil {
		users = i.hooks.Builds.Of(session.AllSessionIDs(job.Session()))
	}
	ref, err := i.hooks.Importer.PullImage(ctx, users, i.layers, pull)
	if err != nil || ref == nil {
		return ref, err
	}
	if lazy := i.hooks.Lazy; lazy != nil && i.image != nil && job != nil {
		if err := lazy.Loaded(ctx, ref, job.Session()); err != nil {
			return nil, errors.Join(err, ref.Release(context.WithoutCancel(ctx)))
		}
	}
	i.hooks.Builds.SetFiles(i.vertex, ref)
	return ref, nil
}
