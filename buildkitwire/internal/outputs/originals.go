package outputs

import (
	"context"
	"slices"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/distribution/reference"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// originalRemotes returns the blobs that stock would ship, had the cache been plain zstd:
// an image's own for its layers, and for the build's those that an earlier output made.
func (r outputRef) originalRemotes(ctx context.Context, create bool, config cacheconfig.RefConfig, group session.Group) ([]*solver.Remote, error) {
	wanted := config.Compression
	config.Compression.Force = false
	remotes, err := r.ImmutableRef.GetRemotes(ctx, create, config, false, group)
	if err != nil {
		return nil, err
	}
	held := remotes[0].Descriptors
	base := r.output.build.BaseLayers(held)
	originals, lost := r.output.findOriginals(ctx, held, base)

	store := r.output.Store
	conversion := &selective{wanted.Type, map[digest.Digest]bool{}}
	for i, desc := range held {
		if original, ok := originals[i]; ok && wanted.Force {
			if isWrong, err := wanted.Type.NeedsConversion(ctx, store, original.Descriptor); err != nil {
				return nil, err
			} else if isWrong {
				delete(originals, i)
			}
		}
		_, isReplaced := originals[i]
		if isReplaced || !wanted.Force && lost[i] != wanted.Type.MediaType() {
			conversion.spared[desc.Digest] = true
		}
	}
	if slices.ContainsFunc(held, func(desc ocispec.Descriptor) bool { return !conversion.spared[desc.Digest] }) {
		config.Compression = compression.Config{Type: conversion, Force: true, Level: wanted.Level}
		if remotes, err = r.ImmutableRef.GetRemotes(ctx, create, config, false, group); err != nil {
			return nil, err
		}
	}

	layers := slices.Clone(remotes[0].Descriptors)
	for i, desc := range layers {
		if original, ok := originals[i]; ok {
			layers[i] = shippedAs(original.Descriptor, desc)
		} else if chunked.Is(desc) && base[i].Digest != desc.Digest {
			layers[i] = chunked.Announce(desc, nil) // to all who pull it, it is plain zstd
		}
	}
	provider := &shipment{InfoReaderProvider: remotes[0].Provider, ref: r, layers: layers, originals: originals}
	return []*solver.Remote{{Descriptors: layers, Provider: provider}}, nil
}

// findOriginals goes by position. Of an original that has gone, it returns the media type.
func (o *output) findOriginals(ctx context.Context, held []ocispec.Descriptor, base map[int]builds.Blob) (originals map[int]builds.Blob, lost map[int]string) {
	originals, lost = map[int]builds.Blob{}, map[int]string{}
	var mu sync.Mutex
	var probes sync.WaitGroup
	for i, desc := range held {
		if !o.build.MayBeConverted(desc) || base[i].Digest == desc.Digest {
			continue
		}
		probes.Go(func() {
			original, isAvailable := base[i]
			if !isAvailable {
				original, isAvailable = o.build.Original(ctx, manifests.DiffID(desc), o.Store)
			}
			mu.Lock()
			defer mu.Unlock()
			if isAvailable {
				originals[i] = original
			} else {
				lost[i] = original.MediaType
			}
		})
	}
	probes.Wait()
	return originals, lost
}

// shippedAs keeps the annotations that BuildKit would, and says where a push can mount the blob from.
func shippedAs(original, held ocispec.Descriptor) ocispec.Descriptor {
	annotations := chunked.StargzAnnotationsOf(original)
	annotations[labels.LabelUncompressed] = manifests.DiffID(held).String()
	if source, err := reference.ParseNormalizedNamed(original.Annotations[compat.SourceRefAnnotation]); err == nil {
		annotations[manifests.SourceKey(source)] = reference.Path(source)
	}
	return ocispec.Descriptor{MediaType: original.MediaType, Digest: original.Digest, Size: original.Size, URLs: original.URLs, Annotations: annotations}
}

// selective has BuildKit convert some of a chain's layers, and keep the results as it always does.
type selective struct {
	compression.Type
	spared map[digest.Digest]bool
}

func (s *selective) NeedsConversion(ctx context.Context, store content.Store, desc ocispec.Descriptor) (bool, error) {
	if s.spared[desc.Digest] {
		return false, nil
	}
	return s.Type.NeedsConversion(ctx, store, desc)
}
