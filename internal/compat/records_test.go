package compat_test

import (
	"io"
	"testing"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/util/compression"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/compat"
)

func TestAssumeRecordsAreFoundByTheirSnapshotsName(t *testing.T) {
	l := newLab(t, compat.SnapshotterName, 2)
	chain := l.layers(2)
	ref := l.used(chain)
	recordsOfTop := func() []compat.Record {
		return must(compat.RecordsOf(t.Context(), l.options.MetadataStore, l.offers[1].name))(t)
	}
	require.Len(t, recordsOfTop(), 1)
	top := recordsOfTop()[0]
	require.Equal(t, []any{ref.ID(), chain[1], l.offers[0].name, false}, []any{top.ID, top.Layer, top.ParentName, top.IsExtracted})
	require.NoError(t, top.Change(t.Context(), l.worker.CacheMgr, compat.MarkExtracted))
	require.True(t, recordsOfTop()[0].IsExtracted)
	require.Len(t, must(compat.RecordsWithBlobs(l.options.MetadataStore))(t), 2)
	require.Equal(t, []digest.Digest{chain[1].Digest}, compat.HeldBlobs(t.Context(), l.worker.LeaseManager(), top))
	require.Equal(t, chain[1].Digest, compat.BlobOf(ref))
	require.NoError(t, ref.SetLayerType("windows"))
	require.True(t, recordsOfTop()[0].IsWindows)
}

func TestAssumeALazyRecordOpensWithAnyHandlers(t *testing.T) {
	l := newLab(t, compat.SnapshotterName, 2)
	chain := l.layers(2)
	id := l.used(chain).ID()
	_, err := l.worker.CacheMgr.Get(t.Context(), id, nil)
	require.ErrorAs(t, err, new(cache.NeedsRemoteProviderError))

	ref := must(compat.GetWithoutSources(t.Context(), l.worker.CacheMgr, id))(t)
	top := must(ref.GetRemotes(t.Context(), false, as(compression.Default), false, nil))(t)[0].Descriptors[1]
	require.Equal(t, []any{chain[1].MediaType, chain[1].Digest, diffIDOf(chain[1])}, []any{top.MediaType, top.Digest, diffIDOf(top)})
}

func TestAssumeARecordMarkedExtractedIsCountedAndNeedsNoSource(t *testing.T) {
	l := newLab(t, compat.SnapshotterName, 1)
	chain := l.layers(1)
	ref := l.used(chain)
	require.Zero(t, l.sizeOf(ref))
	l.storeBlob(chain[0])

	require.NoError(t, compat.MarkExtracted(ref))
	require.NoError(t, ref.Release(t.Context()))
	usage := must(l.options.Snapshotter.Usage(t.Context(), l.offers[0].name))(t)
	require.Positive(t, usage.Size)
	require.Equal(t, chain[0].Size+usage.Size, l.sizeOf(ref))
	must(l.worker.CacheMgr.Get(t.Context(), ref.ID(), nil))(t)
}

func TestAssumeARecordsLeaseHasItsID(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	ref, blob := l.used(l.layers(1)), l.put(l.worker.ContentStore(), "", []byte("an original")).Digest
	require.NoError(t, compat.HoldBlob(t.Context(), l.worker.LeaseManager(), ref, blob))
	require.True(t, l.isStored(blob))
	l.releaseAndPrune(ref)
	require.False(t, l.isStored(blob))
}

func TestAssumeLeasesWithoutARecordCanBeTold(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	chain, manager := l.layers(1), l.worker.LeaseManager()
	ref := l.used(chain)
	other := must(manager.Create(t.Context(), leases.WithID("of-a-build")))(t)
	dropOrphans := func() (left []string) {
		require.NoError(t, compat.DropOrphanedLeases(t.Context(), manager, l.options.MetadataStore))
		for _, lease := range must(manager.List(t.Context()))(t) {
			left = append(left, lease.ID)
		}
		return left
	}
	require.Len(t, dropOrphans(), 3, "the record's two, and the other")
	require.NoError(t, l.options.MetadataStore.Clear(ref.ID()))
	require.Equal(t, []string{other.ID}, dropOrphans())
	require.False(t, l.isStored(chain[0].Digest))
}

func TestAssumeABlobsLabelsHoldItsDescriptorAndItsVariants(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	chain, store := l.layers(1), l.worker.ContentStore()
	chain[0].Annotations[estargz.TOCJSONDigestAnnotation] = digest.FromString("index").String()
	forced := as(compression.Zstd)
	forced.Compression.Force = true
	converted := must(l.used(chain).GetRemotes(t.Context(), false, forced, false, nil))(t)[0].Descriptors[0]

	stored := must(store.Info(t.Context(), chain[0].Digest))(t)
	require.Equal(t, chain[0], compat.DescriptorOf(stored))
	require.Subset(t, stored.Labels, compat.DescriptorLabels(chain[0].MediaType, chain[0].Annotations))
	require.Equal(t, []ocispec.Descriptor{converted}, compat.Variants(t.Context(), store, chain[0].Digest))
	require.Equal(t, chain, compat.Variants(t.Context(), store, converted.Digest))
}

func TestAssumeAVariantThatWeAddIsUsedCountedAndPruned(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	chain := l.layers(1)
	ref := l.used(chain)
	require.NoError(t, ref.Release(t.Context()))
	before := l.sizeOf(ref)

	ref = l.hit(chain)
	variant := l.put(l.worker.ContentStore(), ocispec.MediaTypeImageLayerZstd, []byte("no converter would make this"))
	variant.Annotations = chain[0].Annotations
	require.NoError(t, compat.AddVariant(t.Context(), l.worker.ContentStore(), l.worker.LeaseManager(), ref, variant))
	require.True(t, l.isStored(variant.Digest))
	forced := as(compression.Zstd)
	forced.Compression.Force = true
	require.Equal(t, variant, must(ref.GetRemotes(t.Context(), false, forced, false, nil))(t)[0].Descriptors[0])
	require.NoError(t, ref.Release(t.Context()))
	require.Equal(t, before+variant.Size, l.sizeOf(ref))
	l.releaseAndPrune(l.hit(chain))
	require.False(t, l.isStored(variant.Digest))
}

func TestAssumeALayersDownloadIsToldByItsWritersName(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	forced := as(compression.Zstd)
	forced.Compression.Force = true
	must(l.used(l.layers(1)).GetRemotes(t.Context(), false, forced, false, nil))(t)
	require.Len(t, l.writers, 2)
	require.True(t, compat.IsLayerDownload(l.writers[0]))
	require.False(t, compat.IsLayerDownload(l.writers[1]), "that is the conversion")
}

func TestAssumeADownloadCanBeReadWhileItGrows(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	writer := must(l.worker.ContentStore().Writer(t.Context(), content.WithRef("layer-growing")))(t)
	defer writer.Close()
	must(writer.Write([]byte("so far")))(t)
	file := must(compat.OpenDownload(l.options.Root, "layer-growing"))(t)
	defer file.Close()
	require.Equal(t, "so far", string(must(io.ReadAll(file))(t)))
}
