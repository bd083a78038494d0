package compat_test

import (
	"testing"

	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/cache"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/compat"
)

func TestAssumeRecordsAreDroppedWithAllThatStandOnThem(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	base := l.used(l.layers(1))
	torn, beside := l.step(base), l.step(base)
	above := l.step(torn)
	merged := must(l.worker.CacheMgr.Merge(t.Context(), []cache.ImmutableRef{beside, above}, nil))(t)
	must(compat.DropRecordsOn(t.Context(), l.options, []string{compat.SnapshotName("buildkit/7/" + torn.ID())}))(t)
	for ref, isKept := range map[cache.ImmutableRef]bool{base: true, beside: true, torn: false, above: false, merged: false} {
		_, hasRecord := l.options.MetadataStore.Get(ref.ID())
		_, err := l.options.Snapshotter.Stat(t.Context(), compat.SnapshotOf(ref))
		require.Equal(t, []bool{isKept, isKept}, []bool{hasRecord, !errdefs.IsNotFound(err)})
	}
}

func TestAssumeAnActiveSnapshotIsCommittedUntilItIsWrittenAgain(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	active := must(l.worker.CacheMgr.New(t.Context(), nil, nil, cache.CachePolicyRetain))(t)
	require.False(t, compat.IsCommitted(l.options.MetadataStore, active.ID()))
	result := must(active.Commit(t.Context()))(t)
	require.True(t, compat.IsCommitted(l.options.MetadataStore, active.ID()))
	require.Equal(t, active.ID(), compat.SnapshotOf(result))
	require.NoError(t, result.Release(t.Context()))
	must(l.worker.CacheMgr.GetMutable(t.Context(), active.ID()))(t)
	require.False(t, compat.IsCommitted(l.options.MetadataStore, active.ID()))
}
