package outputs

import (
	"context"
	"maps"
	"slices"

	"github.com/moby/buildkit/cache"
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
func (o *Outputs) GetRemotes(ctx context.Context, request compat.BlobsRequest) ([]*solver.Remote, error) {
	build, wanted := builds.Exporting(ctx), request.Compression
	upgraded, isUpgraded := wanted.Type.(*compress.GzipWithCopies)
	if request.Ref == nil || build == nil || wanted.Type == nil {
		return o.Converter.GetRemotes(ctx, request)
	} else if err := o.Claims.Confirm(ctx, []*builds.Build{build}, request.Ref); err != nil {
		return nil, err
	}
	switch {
	case compress.IsByPosition(wanted):
		// Ask for no variants, because an inline cache drops a step whose variant is not in the image.
		return request.With(wanted).Unforced().Stock(ctx)
	case isUpgraded:
		// Make the gzip blobs first, so that they become the layers' own, as in stock.
		request.Compression.Type = upgraded.Type
		remotes, err := o.originalRemotes(ctx, request, nil)
		if err != nil {
			return nil, err
		}
		request.PreferNonDistributable = false
		copies, err := o.Converter.GetRemotes(ctx, request.With(upgraded.Chunked))
		if err != nil {
			return nil, err
		}
		upgraded.Offer(copies[0])
		return remotes, nil
	case compress.IsChunked(wanted):
		remotes, err := o.Converter.GetRemotes(ctx, request)
		if err == nil {
			noteConversions(ctx, build, request.Ref, remotes[0].Descriptors)
		}
		return remotes, err
	}
	remotes, err := o.originalRemotes(ctx, request, nil)
	if isForProvenance := !request.Create && !request.All; isForProvenance {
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
	defer compat.Release(ctx, chain)
	for i, record := range chain {
		if own := compat.BlobOf(record); own != layers[i].Digest {
			build.Converted.Store(layers[i].Digest, own)
		}
	}
}

// originalRemotes returns the blobs that stock would have if the cache had been plain zstd. The layers at the
// positions in forced are always converted.
func (o *Outputs) originalRemotes(ctx context.Context, request compat.BlobsRequest, forced []int) ([]*solver.Remote, error) {
	wanted, unforced := request.Compression, request.Unforced()
	unforced.All = request.All && !wanted.Force
	remotes, err := o.Converter.GetRemotes(ctx, unforced)
	if err != nil {
		return nil, err
	}
	held := remotes[0].Descriptors
	originals := builds.Exporting(ctx).OriginalsOf(ctx, held, o.Store)
	hasLostGzip := slices.Contains(slices.Collect(maps.Values(originals.Lost)), compression.Gzip.MediaType())
	if hasLostGzip && !wanted.Force && len(forced) == 0 && wanted.Type.String() != compression.Gzip.String() {
		wanted = compression.New(compression.Gzip) // stock would reuse its gzip blobs, whatever was requested
	}
	conversion := &compress.Sparing{Type: wanted.Type, Spared: map[digest.Digest]bool{}}
	if wanted.Type == compression.Gzip && !builds.Exporting(ctx).IsReproducible.Load() {
		conversion.Type = compress.ParallelGzip
	}
	for i, desc := range held {
		original, hasOriginal := originals.Found[i]
		isForced := slices.Contains(forced, i)
		isWrong := isForced
		if hasOriginal && !isForced && wanted.Force && !hasCompression(original.Descriptor, wanted.Type) {
			if isWrong, err = wanted.Type.NeedsConversion(ctx, o.Store, original.Descriptor); err != nil {
				return nil, err
			}
		}
		if isWrong {
			delete(originals.Found, i)
		}
		isMadeAgain := isForced || request.Create && originals.Lost[i] == wanted.Type.MediaType()
		if hasOriginal && !isWrong || !wanted.Force && !isMadeAgain {
			conversion.Spared[desc.Digest] = true
		}
	}
	if slices.ContainsFunc(held, func(desc ocispec.Descriptor) bool { return !conversion.Spared[desc.Digest] }) {
		converting := request.With(compression.Config{Type: conversion, Force: true, Level: wanted.Level})
		if remotes, err = o.Converter.GetRemotes(ctx, converting); err != nil {
			return nil, err
		}
	}
	if len(originals.Found) == 0 {
		return withoutChunkedVariants(remotes), nil
	}
	return []*solver.Remote{o.withOriginals(ctx, request.Ref, remotes[0], originals.Found)}, nil
}

// withoutChunkedVariants drops the combinations of a chain's blobs that stock would not have. The chain itself is first.
func withoutChunkedVariants(remotes []*solver.Remote) []*solver.Remote {
	own := remotes[0].Descriptors
	stockHas := func(variant, desc ocispec.Descriptor) bool {
		return variant.Digest == desc.Digest || !chunked.Is(variant)
	}
	return slices.DeleteFunc(remotes, func(r *solver.Remote) bool { return !slices.EqualFunc(r.Descriptors, own, stockHas) })
}
