package chunked

import (
	"context"
	"slices"

	"github.com/moby/buildkit/cache"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/moby/buildkit/worker"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Worker makes exports as zstd:chunked cheaper where nothing has to be converted.
type Worker struct{ worker.Worker }

// GetRemotes is the hook through which BuildKit asks for a ref's blobs. Forcing
// a compression costs several commits for every layer of every record, even
// when all are right already, as they are after a lazy import.
func (Worker) GetRemotes(ctx context.Context, ref cache.ImmutableRef, create bool, config cacheconfig.RefConfig, all bool, group session.Group) ([]*solver.Remote, error) {
	if ref == nil {
		return nil, nil
	}
	if config.Compression.Type == nil || config.Compression.Type.String() != Name {
		return withLazyBlobs(ref.GetRemotes(ctx, create, config, all, group))
	}
	// With a plain base, going straight on keeps all conversions in parallel.
	if baseIsIndexed(ctx, ref, config, group) {
		remotes, err := unforcedRemotes(ctx, ref, create, config, group)
		if err != nil || allIndexed(remotes) {
			return remotes, err
		}
	}
	return ref.GetRemotes(context.WithValue(ctx, converting{}, true), create, config, all, group)
}

// withLazyBlobs mends the variants that follow the first remote. BuildKit looks for
// their blobs in its store alone, and drops the step from a cache if one is lazy.
func withLazyBlobs(remotes []*solver.Remote, err error) ([]*solver.Remote, error) {
	for i := 1; i < len(remotes); i++ {
		provider := contentutil.NewMultiProvider(remotes[i].Provider)
		for _, desc := range remotes[0].Descriptors {
			provider.Add(desc.Digest, remotes[0].Provider)
		}
		remotes[i].Provider = provider
	}
	return remotes, err
}

func baseIsIndexed(ctx context.Context, ref cache.ImmutableRef, config cacheconfig.RefConfig, group session.Group) bool {
	chain := ref.LayerChain()
	defer chain.Release(context.WithoutCancel(ctx)) //nolint:errcheck // only clones
	if len(chain) == 0 {
		return false
	}
	remotes, err := unforcedRemotes(ctx, chain[0], false, config, group)
	return err == nil && allIndexed(remotes)
}

func unforcedRemotes(ctx context.Context, ref cache.ImmutableRef, create bool, config cacheconfig.RefConfig, group session.Group) ([]*solver.Remote, error) {
	config.Compression.Force = false
	return ref.GetRemotes(ctx, create, config, false, group)
}

func allIndexed(remotes []*solver.Remote) bool {
	return len(remotes) == 1 && !slices.ContainsFunc(remotes[0].Descriptors, func(desc ocispec.Descriptor) bool { return !Is(desc) })
}
