package explain

import (
	"context"
	"sync"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/source"
	"github.com/opencontainers/go-digest"
)

// resolvedSource is what an image, a context, a repository or a URL has turned out to be.
type resolvedSource struct {
	// key is the last of the source's cache keys. For an image, it ignores the other platforms in the index.
	key string
	// pin is an image's digest, or a commit.
	pin string
	// files is nil until BuildKit has fetched the source. BuildKit holds it for as long as a build has the source.
	files cache.ImmutableRef
	users session.Group
}

type sourceState struct {
	mu sync.Mutex
	resolvedSource
}

// resolved returns the zero value for a source that is not watched.
func (x *Explainer) resolved(v solver.Vertex) resolvedSource {
	state, ok := x.sources.Load(v.Digest())
	if !ok {
		return resolvedSource{}
	}
	state.mu.Lock()
	defer state.mu.Unlock()
	return state.resolvedSource
}

// WrapSource lets the explainer see the keys and the files of a source.
func (x *Explainer) WrapSource(stock source.Source) source.Source { return watchedSource{stock, x} }

type watchedSource struct {
	source.Source
	explainer *Explainer
}

func (s watchedSource) Resolve(ctx context.Context, id source.Identifier, sessions *session.Manager, v solver.Vertex) (source.SourceInstance, error) {
	instance, err := s.Source.Resolve(ctx, id, sessions, v)
	if err != nil || v == nil {
		return instance, err
	}
	return watchedInstance{instance, s.explainer, v.Digest(), &sourceState{}}, nil
}

type watchedInstance struct {
	source.SourceInstance
	explainer *Explainer
	vertex    digest.Digest
	state     *sourceState
}

func (i watchedInstance) CacheKey(ctx context.Context, job solver.JobContext, index int) (key, pin string, options solver.CacheOpts, done bool, err error) {
	key, pin, options, done, err = i.SourceInstance.CacheKey(ctx, job, index)
	if err != nil || job == nil || index > 0 {
		return key, pin, options, done, err
	}
	last := key
	if !done { // only an image has a second key, and it needs no further request
		if last, _, _, _, err = i.SourceInstance.CacheKey(ctx, job, 1); err != nil {
			return key, pin, options, done, err
		}
	}
	i.state.mu.Lock()
	i.state.key, i.state.pin, i.state.users = last, pin, job.Session()
	i.state.mu.Unlock()
	i.explainer.sources.Store(i.vertex, i.state)
	return key, pin, options, done, job.Cleanup(func() error {
		i.explainer.sources.CompareAndDelete(i.vertex, i.state)
		return nil
	})
}

func (i watchedInstance) Snapshot(ctx context.Context, job solver.JobContext) (cache.ImmutableRef, error) {
	ref, err := i.SourceInstance.Snapshot(ctx, job)
	if err == nil {
		i.state.mu.Lock()
		i.state.files = ref
		i.state.mu.Unlock()
	}
	return ref, err
}
