package outputs

import (
	"context"
	"maps"
	"slices"

	"github.com/moby/buildkit/cache"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// GetRemotes replaces a ref's own GetRemotes method for everything that a build writes other than its images:
// provenance, an inline cache, and caches with any compression.
func (o *Outputs) GetRemotes(ctx context.Context, ref cache.ImmutableRef, create bool, config cacheconfig.RefConfig, all bool, group session.Group) ([]*solver.Remote, error) {
	build := builds.Exporting(ctx)
	if ref == nil || build == nil || config.Compression.Type == nil {
		return o.Converter.GetRemotes(ctx, ref, create, config, all, group)
	}
	if compress.IsByPosition(config.Compression) {
		config.Compression.Force = false
		// Ask for no variants, because an inline cache drops a step whose variant is not in the image.
		return ref.GetRemotes(ctx, create, config, false, group)
	}
	if upgraded, ok := config.Compression.Type.(*compress.GzipWithCopies); ok {
		// Make the gzip blobs first, so that they become the layers' own, as in stock.
		config.Compression.Type = upgraded.Type
		remotes, err := o.originalRemotes(ctx, build, ref, create, config, all, group, nil)
		if err != nil {
			return nil, err
		}
		copies, err := o.Converter.GetRemotes(ctx, ref, create, cacheconfig.RefConfig{Compression: upgraded.Chunked}, false, group)
		if err != nil {
			return nil, err
		}
		upgraded.Offer(copies[0])
		return remotes, nil
	}
	if compress.IsChunked(config.Compression) {
		remotes, err := o.Converter.GetRemotes(ctx, ref, create, config, all, group)
		if err == nil {
			noteConversions(ctx, build, ref, remotes[0].Descriptors)
		}
		return remotes, err
	}
	remotes, err := o.originalRemotes(ctx, build, ref, create, config, all, group, nil)
	if isForProvenance := !create && !all; isForProvenance {
		remotes = build.AsInImages(remotes)
	}
	return remotes, err
}

// hasCompression reports whether a blob is of the given type, without reading it.
func hasCompression(desc ocispec.Descriptor, wanted compression.Type) bool {
	_, hasIndex := chunked.RefOf(desc)
	return compression.IsMediaType(wanted, desc.MediaType) && hasIndex == (wanted == compression.EStargz)
}

func noteConversions(ctx context.Context, build *builds.Build, ref cache.ImmutableRef, layers []ocispec.Descriptor) {
	chain := ref.LayerChain()
	defer chain.Release(context.WithoutCancel(ctx)) //nolint:errcheck // the chain holds only cloned refs
	for i, record := range chain {
		if own := compat.BlobOf(record); own != layers[i].Digest {
			build.Converted.Store(layers[i].Digest, own)
		}
	}
}

// originalRemotes returns the blobs that stock would have if the cache had been plain zstd. The layers at the
// positions in forced are always converted.
func (o *Outputs) originalRemotes(ctx context.Context, build *builds.Build, ref cache.ImmutableRef, create bool, config cacheconfig.RefConfig, all bool, group session.Group,
	forced []int,
) ([]*solver.Remote, error) {
	wanted, unforced := config.Compression, config
	unforced.Compression.Force = false
	remotes, err := o.Converter.GetRemotes(ctx, ref, create, unforced, all && !wanted.Force, group)
	if err != nil {
		return nil, err
	}
	held := remotes[0].Descriptors
	originals := build.OriginalsOf(ctx, held, o.Store)
	if !wanted.Force && len(forced) == 0 && slices.Contains(slices.Collect(maps.Values(originals.Lost)), compression.Gzip.MediaType()) && wanted.Type != compression.Gzip {
		wanted = compression.New(compression.Gzip) // stock would reuse its gzip blobs, whatever was requested
	}
	conversion := &compress.Sparing{Type: wanted.Type, Spared: map[digest.Digest]bool{}}
	for i, desc := range held {
		if original, ok := originals.Found[i]; slices.Contains(forced, i) {
			delete(originals.Found, i)
		} else if ok && wanted.Force && !hasCompression(original.Descriptor, wanted.Type) {
			if isWrong, err := wanted.Type.NeedsConversion(ctx, o.Store, original.Descriptor); err != nil {
				return nil, err
			} else if isWrong {
				delete(originals.Found, i)
			}
		}
		_, isReplaced := originals.Found[i]
		isMadeAgain := create && originals.Lost[i] == wanted.Type.MediaType() || slices.Contains(forced, i)
		if isReplaced || !wanted.Force && !isMadeAgain {
			conversion.Spared[desc.Digest] = true
		}
	}
	if slices.ContainsFunc(held, func(desc ocispec.Descriptor) bool { return !conversion.Spared[desc.Digest] }) {
		config.Compression = compression.Config{Type: conversion, Force: true, Level: wanted.Level}
		if remotes, err = o.Converter.GetRemotes(ctx, ref, create, config, false, group); err != nil {
			return nil, err
		}
	}
	if len(originals.Found) == 0 {
		// BuildKit also returns every combination of the layers' variant blobs. Drop the combinations with a
		// zstd:chunked variant, because stock would not have them.
		own := remotes[0].Descriptors
		return slices.DeleteFunc(remotes, func(remote *solver.Remote) bool {
			return !slices.EqualFunc(remote.Descriptors, own, func(other, desc ocispec.Descriptor) bool { return other.Digest == desc.Digest || !chunked.Is(other) })
		}), nil
	}
	layers := slices.Clone(remotes[0].Descriptors)
	for i, original := range originals.Found {
		layers[i] = original.InPlaceOf(layers[i])
	}
	return []*solver.Remote{{Descriptors: layers, Provider: o.newShipment(ctx, ref, remotes[0].Provider, layers, originals.Found)}}, nil
}
