package caches

// A layer that an image output has made as gzip stays gzip in stock's cache, and so in
// every later image. We keep that blob beside ours, as the result of a record that no
// step asks for: every backend stores it, and stock ignores it.

import (
	"context"
	"errors"
	"maps"
	"sync"

	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/manifests"
)

// These keys are part of the stored format. The marker is for backends that lose annotations.
var chunkedMarker = digest.FromString("lazylayer zstd:chunked v1")

func originalKey(diffID digest.Digest) digest.Digest {
	return digest.FromString("lazylayer original v1 " + diffID.String())
}

// recordOf is what BuildKit stores for a key's first output.
func recordOf(key digest.Digest) digest.Digest { return digest.FromString(key.String() + "@0") }

// needsKeeping is false for zstd, which zstd:chunked can stand in for.
func needsKeeping(desc ocispec.Descriptor) bool {
	return manifests.IsTar(desc) && !chunked.IsZstd(desc)
}

// addOriginals leaves out the layers of images, which each build finds there.
func (e *exporter) addOriginals(ctx context.Context) error {
	build := builds.Exporting(ctx)
	var own []ocispec.Descriptor
	seen := map[digest.Digest]bool{}
	for _, remote := range e.remotes {
		base := build.BaseLayers(remote.Descriptors)
		for i, desc := range remote.Descriptors {
			if _, isBase := base[i]; !isBase && chunked.Is(desc) && !seen[manifests.DiffID(desc)] {
				own, seen[manifests.DiffID(desc)] = append(own, desc), true
			}
		}
	}
	originals := make([]builds.Blob, len(own))
	var probes sync.WaitGroup
	for i, desc := range own {
		probes.Go(func() { originals[i] = e.originalOf(ctx, build, desc) })
	}
	probes.Wait()
	for _, original := range originals {
		if original.Provider == nil {
			continue
		}
		original.Annotations = maps.Clone(original.Annotations)
		original.Annotations[chunked.OriginalAnnotation] = "v1"
		remote := &solver.Remote{Descriptors: []ocispec.Descriptor{original.Descriptor}, Provider: original}
		if _, _, err := e.Add(recordOf(originalKey(manifests.DiffID(original.Descriptor))), nil, []solver.CacheExportResult{{Result: remote}}); err != nil {
			return err
		}
	}
	_, _, err := e.Add(recordOf(chunkedMarker), nil, nil)
	return err
}

// originalOf returns the zero Blob if there is none.
func (e *exporter) originalOf(ctx context.Context, build *builds.Build, desc ocispec.Descriptor) builds.Blob {
	store := e.backend.Store
	if imported, isAvailable := build.Original(ctx, manifests.DiffID(desc), store); isAvailable {
		return imported
	}
	for _, variant := range blobs.Variants(ctx, store, desc.Digest) {
		if needsKeeping(variant) {
			variant.Annotations[labels.LabelUncompressed] = manifests.DiffID(desc).String()
			return builds.Blob{Descriptor: variant, Provider: store}
		}
	}
	return builds.Blob{}
}

// importedCache implements builds.Cache.
type importedCache struct{ records solver.CacheManager }

// lookup marks a load that wants only the record's descriptors. BuildKit shows them
// to nobody but FromRemote, which then fails with a foundRemote.
type lookup struct{}

func isLookup(ctx context.Context) bool { return ctx.Value(lookup{}) != nil }

type foundRemote struct{ *solver.Remote }

func (foundRemote) Error() string { return "the record was only looked up" }

func (c importedCache) IsChunked() bool {
	keys, _ := c.records.Query(nil, 0, chunkedMarker, 0)
	return len(keys) > 0
}

func (c importedCache) Original(ctx context.Context, diffID digest.Digest) (builds.Blob, bool) {
	keys, _ := c.records.Query(nil, 0, originalKey(diffID), 0) // a cache that fails has none
	for _, key := range keys {
		records, _ := c.records.Records(ctx, key)
		for _, record := range records {
			_, err := c.records.Load(context.WithValue(ctx, lookup{}, true), record)
			found, ok := errors.AsType[foundRemote](err)
			if ok && len(found.Descriptors) == 1 && needsKeeping(found.Descriptors[0]) && manifests.DiffID(found.Descriptors[0]) == diffID {
				return builds.Blob{Descriptor: found.Descriptors[0], Provider: found.Provider}, true
			}
		}
	}
	return builds.Blob{}, false
}
