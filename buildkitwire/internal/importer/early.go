package importer

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/moby/buildkit/session"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// imports is a build's state.
type imports struct {
	// early has the caches that are being opened before BuildKit has asked for them.
	early syncmap.Map[digest.Digest, func() (backend.Cache, error)]
	// loaders has the caches that BuildKit has imported.
	loaders syncmap.Map[*importingWorker, struct{}]
}

func (*imports) End() {}

// Begin is a [builds.Feature].
func (*Importer) Begin(*builds.Build) (builds.State, error) { return new(imports), nil }

// Anticipate starts opening a build's caches, and probes the blobs of their longest chains, so that connections are
// already open at a hit. BuildKit would open a cache only after the frontend has run and the base image is resolved.
func (m *Importer) Anticipate(build *builds.Build) {
	for _, named := range build.Request.GetCache().GetImports() {
		ours, ok := m.Backends[named.GetType()]
		if !ok || m.Layers == nil || named.GetType() == "local" { // the client's connection is open already
			continue
		}
		open := sync.OnceValues(func() (backend.Cache, error) {
			return ours.Import(build.Context(), session.NewGroup(build.Session()), named.GetAttrs(), true)
		})
		key := earlyKey(named.GetType(), named.GetAttrs())
		if _, isRepeat := builds.StateOf[*imports](build).early.LoadOrStore(key, open); !isRepeat {
			build.Go(func(context.Context) { m.probeLongestChain(build, open) })
		}
	}
}

func (m *Importer) probeLongestChain(build *builds.Build, open func() (backend.Cache, error)) {
	cache, err := open()
	if err != nil || len(cache.Snapshots) == 0 {
		return // the import reports any error
	}
	chain := m.register(likelyChain(cache.Snapshots[0], build.Job), *cache.Location)
	for _, l := range chain[:min(len(chain), fetch.DefaultConcurrency)] {
		build.Go(func(ctx context.Context) { _ = m.probe(ctx, []*builds.Build{build}, l.Blob) }) // a hit probes again
	}
}

// likelyChain returns the longest chain of the job's last build. It is only a prediction, so errors are left to the import.
func likelyChain(cache sharedcache.Snapshot, job sharedcache.Job) []ocispec.Descriptor {
	contents, _ := sharedcache.Parse(cache.Config)
	config := sharedcache.Contents{Builds: []sharedcache.Build{contents.LatestOf(job.ID)}}.Config()
	listed := manifests.Manifest{Manifests: slices.Collect(maps.Values(cache.Blobs))}
	chain, _ := listed.LongestChain(&config)
	return chain
}

// earlyKey is a digest, because attributes hold secrets.
func earlyKey(cacheType string, attrs map[string]string) digest.Digest {
	return digest.FromString(fmt.Sprintf("%s %q", cacheType, attrs))
}

// open takes over the cache that one of the builds has started opening, or else opens it.
func (m *Importer) open(ctx context.Context, request cacheImport, group session.Group) (backend.Cache, error) {
	for _, state := range builds.StatesOf[*imports](request.builds...) {
		if opening, ok := state.early.LoadAndDelete(earlyKey(request.cacheType, request.attributes)); ok {
			return opening()
		}
	}
	return m.Backends[request.cacheType].Import(ctx, group, request.attributes, m.Layers != nil)
}

// probe checks that a blob exists, unless an earlier probe for one of the builds has found it.
func (m *Importer) probe(ctx context.Context, users []*builds.Build, blob digest.Digest) error {
	hasFound := func(b *builds.Build) bool {
		_, ok := b.Found.Load(blob)
		return ok
	}
	if slices.ContainsFunc(users, hasFound) {
		return nil
	} else if err := m.Blobs.Check(ctx, blob); err != nil {
		return err
	}
	for _, build := range users {
		build.Found.Store(blob, struct{}{})
	}
	return nil
}
