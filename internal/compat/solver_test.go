package compat_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/inline"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	solvererrors "github.com/moby/buildkit/solver/errdefs"
	"github.com/moby/buildkit/source/containerimage"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/grpcerrors"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/harness"
	"github.com/lazylayer/lazylayer/internal/layer"
)

func TestAssumeAnInlineCacheTakesDiffIDs(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	exporter, chain := inline.NewExporter().(compat.InlineExporter), l.layers(1)
	_, _, err := exporter.Add(digest.FromString("key"), nil, []solver.CacheExportResult{{Result: &solver.Remote{Descriptors: chain, Provider: l.source}}})
	require.NoError(t, err)
	require.Empty(t, must(exporter.ExportForLayers(t.Context(), []digest.Digest{digest.FromString("other")}))(t))
	require.NotEmpty(t, must(exporter.ExportForLayers(t.Context(), []digest.Digest{digest.Digest(chain[0].Annotations[labels.LabelUncompressed])}))(t))
}

func TestAssumeALazyResultExistsOnlyForOneWhoKnowsItsBlobs(t *testing.T) {
	l, workers := newLab(t, "overlayfs", 0), &worker.Controller{}
	require.NoError(t, workers.Add(l.worker))
	chain, results := l.layers(1), worker.NewCacheResultStorage(workers)
	ref := l.hit(chain)
	id := worker.NewWorkerRefResult(ref, l.worker).ID()
	require.False(t, results.Exists(t.Context(), id))
	require.True(t, results.Exists(solver.WithCacheOptGetter(t.Context(), func(bool, ...any) map[any]any {
		return map[any]any{cache.DescHandlerKey(chain[0].Digest): ref.DescHandler(chain[0].Digest)}
	}), id))
}

func TestAssumeALazyBlobIsPushedFromItsSourceRef(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	chain := l.layers(1)
	chain[0].Annotations[compat.SourceRefAnnotation] = cacheRef
	pushed := must(l.hit(chain).GetRemotes(t.Context(), false, as(compression.Default), false, nil))(t)[0].Descriptors[0]
	require.Equal(t, "app", pushed.Annotations[labels.LabelDistributionSource+".registry.example"])
}

// cacheOf writes a cache with one record, which has no inputs, and pads its manifest to size.
func (l *lab) cacheOf(key digest.Digest, layer ocispec.Descriptor, size int) (manifest ocispec.Descriptor) {
	chains := v1.NewCacheChains()
	remote := &solver.Remote{Descriptors: []ocispec.Descriptor{layer}, Provider: l.source}
	_, _, err := chains.Add(compat.RootRecordDigest(key), nil, []solver.CacheExportResult{{Result: remote}})
	require.NoError(l, err)
	config, _, err := chains.Marshal(l.Context())
	require.NoError(l, err)
	text := must(json.Marshal(ocispec.Manifest{
		MediaType: ocispec.MediaTypeImageManifest, Layers: remote.Descriptors,
		Config: l.put(l.source, cachetypes.CacheConfigMediaTypeV0, must(json.Marshal(config))(l.T)),
	}))(l.T)
	return l.put(l.source, ocispec.MediaTypeImageManifest, append(text, bytes.Repeat([]byte(" "), max(size-len(text), 0))...))
}

func TestAssumeARecordWithoutInputsTravelsAndKeepsItsTime(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	key, layer, created := digest.FromString("key"), l.layers(1)[0], time.Unix(1e9, 5).UTC()
	layer.Annotations[compat.CreatedAtAnnotation] = created.Format(time.RFC3339Nano)
	imported := must(remotecache.NewImporter(l.source).Resolve(t.Context(), l.cacheOf(key, layer, 0), "id", l.worker))(t)
	keys := must(imported.Query(nil, 0, key, 0))(t)
	require.Len(t, keys, 1)
	records := must(imported.Records(t.Context(), keys[0]))(t)
	require.Len(t, records, 1)
	ref := must(imported.Load(t.Context(), records[0]))(t).Sys().(*worker.WorkerRef).ImmutableRef
	require.Equal(t, layer.Digest, compat.BlobOf(ref))
	require.True(t, created.Equal(ref.GetCreatedAt()))
}

func TestAssumeTheLimitOfACachesManifest(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	for size, fits := range map[int]bool{compat.MaxCacheDocumentSize: true, compat.MaxCacheDocumentSize + 1: false} {
		_, err := remotecache.NewImporter(l.source).Resolve(t.Context(), l.cacheOf(digest.FromString("key"), l.layers(1)[0], size), "id", l.worker)
		require.Equal(t, fits, err == nil, "%d bytes: %v", size, err)
	}
}

func TestAssumeVariantsOfAChainForgetItsLazyBlobs(t *testing.T) {
	l := newLab(t, compat.SnapshotterName, 1)
	chain := l.layers(1)
	step := must(must(l.worker.CacheMgr.New(t.Context(), l.used(chain), nil))(t).Commit(t.Context()))(t)
	require.NoError(t, step.Finalize(t.Context()))
	remotes := must(step.GetRemotes(t.Context(), true, as(compression.Gzip), true, nil))(t)
	require.Len(t, remotes, 2)
	_, err := remotes[1].Provider.Info(t.Context(), chain[0].Digest)
	require.Error(t, err, "BuildKit has mended this: remove WithLazyBlobs")
	must(must(compat.WithLazyBlobs(remotes, nil))(t)[1].Provider.Info(t.Context(), chain[0].Digest))(t)
}

func TestAssumeAnImagesFirstCacheKeyComesWithItsLayers(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	registry, archive := must(harness.StartRegistry(t.TempDir()))(t), harness.Tar(harness.File("file", 0o644, nil))
	defer func() { require.NoError(t, registry.Stop()) }()
	require.NoError(t, registry.PushImage("image", ocispec.ImageConfig{}, archive))

	name := must(containerimage.NewImageIdentifier(registry.Address + "/image:latest"))(t)
	image := must(l.worker.ImageSource.Resolve(t.Context(), name, must(session.NewManager())(t), nil))(t)
	_, pin, options, _, err := image.CacheKey(t.Context(), nil, 0)
	require.NoError(t, err)
	var manifest ocispec.Manifest
	require.NoError(t, json.Unmarshal(must(content.ReadBlob(t.Context(), l.worker.ContentStore(), ocispec.Descriptor{Digest: digest.Digest(pin)}))(t), &manifest))
	handler := compat.ImageLayerHandler(options, manifest.Layers[0].Digest)
	require.Equal(t, digest.FromBytes(archive).String(), handler.Annotations[labels.LabelUncompressed])
	require.Equal(t, registry.Address+"/image:latest", handler.Ref)
}

func TestAssumeAnErrorsDetailsSurviveAFrontend(t *testing.T) {
	sent := &layer.Error{Fault: layer.Unavailable, Blob: digest.FromString("blob"), HTTPStatus: http.StatusNotFound, Err: errors.New("cause")}
	err := solvererrors.WrapVertex(fmt.Errorf("step: %w", sent), digest.FromString("vertex"))
	for range 2 { // to the frontend, and back
		err = grpcerrors.FromGRPC(grpcerrors.ToGRPC(t.Context(), err))
	}
	got := layer.ErrorIn(fmt.Errorf("solving: %w", err))
	require.NotNil(t, got)
	require.Equal(t, []any{sent.Fault, sent.Blob, sent.HTTPStatus}, []any{got.Fault, got.Blob, got.HTTPStatus})
	require.EqualError(t, err, "step: cause")
}

func TestAssumeALinksSelectorCanHoldAnyText(t *testing.T) {
	chains, key := v1.NewCacheChains(), digest.FromString("key")
	anchor, _, err := chains.Add(compat.RootRecordDigest(key), nil, nil)
	require.NoError(t, err)
	_, _, err = chains.Add(digest.FromString("record"), [][]solver.CacheLink{{{Src: anchor, Selector: "no digest"}}}, nil)
	require.NoError(t, err)
	config, _, err := chains.Marshal(t.Context())
	require.NoError(t, err)

	imported := v1.NewCacheChains()
	require.NoError(t, v1.Parse(must(json.Marshal(config))(t), nil, imported))
	keys, _, err := v1.NewCacheKeyStorage(imported, nil)
	require.NoError(t, err)
	require.Equal(t, []string{"no digest"}, compat.ImportedPart{Keys: keys}.SelectorsFrom(key))
}
