package compress

import (
	"context"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/moby/buildkit/cache"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/flightcontrol"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/origin"
)

// Converter answers for a ref's blobs. It makes exports as zstd:chunked cheaper where
// nothing has to be converted, or where a layer's tar is on disk.
type Converter struct {
	Store   content.Store
	Leases  leases.Manager
	Catalog *origin.Catalog
	// StreamedLayer finds a blob whose verified tar is on disk. It is nil if layers cannot be lazy.
	StreamedLayer func(blob digest.Digest) (layer.Layer, bool)

	conversions flightcontrol.Group[struct{}]
}

// GetRemotes stands in for the ref's own method. Forcing
// a compression costs several commits for every layer of every record, even
// when all are right already, as they are after a lazy import.
func (c *Converter) GetRemotes(ctx context.Context, ref cache.ImmutableRef, create bool, config cacheconfig.RefConfig, all bool, group session.Group) ([]*solver.Remote, error) {
	if ref == nil {
		return nil, nil
	}
	if config.Compression.Force {
		var err error
		if config.Compression.Type, err = c.prepareKeptLayers(ctx, ref, config.Compression.Type); err != nil {
			return nil, err
		}
	}
	if !IsChunked(config.Compression) {
		return compat.WithLazyBlobs(ref.GetRemotes(ctx, create, config, all, group))
	}
	// With a plain base, going straight on keeps all conversions in parallel.
	if baseIsIndexed(ctx, ref, config, group) {
		remotes, err := unforcedRemotes(ctx, ref, create, config, group)
		if err != nil || allIndexed(remotes) {
			return remotes, err
		}
	}
	if err := c.convertTars(ctx, ref, create, config, group); err != nil {
		return nil, err
	}
	return ref.GetRemotes(ctx, create, config, all, group)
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
	return len(remotes) == 1 && !slices.ContainsFunc(remotes[0].Descriptors, func(desc ocispec.Descriptor) bool { return !chunked.Is(desc) })
}
