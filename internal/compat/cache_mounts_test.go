package compat_test

import (
	"context"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/cache"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/frontend/gateway/container"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver/llbsolver/mounts"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/util/compression"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// keyNoter notes the values that BuildKit sets on a record that it has just made.
type keyNoter struct {
	cache.Manager
	keys *[]string
}

type notingRef struct {
	cache.MutableRef
	keys *[]string
}

func (n keyNoter) New(ctx context.Context, parent cache.ImmutableRef, sessions session.Group, options ...cache.RefOption) (cache.MutableRef, error) {
	ref, err := n.Manager.New(ctx, parent, sessions, options...)
	return notingRef{ref, n.keys}, err
}

func (r notingRef) SetString(key, value, index string) error {
	*r.keys = append(*r.keys, key)
	return r.MutableRef.SetString(key, value, index)
}

func TestAssumeACacheMountsRecordHasItsID(t *testing.T) {
	l, ctx := newLab(t, "overlayfs", 0), t.Context()
	records, keys := l.worker.CacheMgr, []string{}
	parent := must(must(records.New(ctx, nil, nil))(t).Commit(ctx))(t)
	for _, from := range []cache.ImmutableRef{nil, parent} {
		manager := mounts.NewMountManager("test", keyNoter{records, &keys}, nil)
		ref := must(manager.MountableCache(ctx, &pb.Mount{CacheOpt: &pb.CacheOpt{ID: "a:b", Sharing: pb.CacheSharingOpt_PRIVATE}}, from, nil))(t)
		require.Equal(t, client.UsageRecordTypeCacheMount, ref.GetRecordType())
		require.True(t, compat.IsCacheMount(l.options.MetadataStore, ref.ID()))
		must(l.options.Snapshotter.Stat(ctx, ref.ID()))(t)

		id, parentID := compat.CacheMountID(ref)
		require.Equal(t, "a:b", id)
		require.Equal(t, from != nil, parentID == parent.ID())
		before := time.Now()
		require.NoError(t, ref.Release(ctx))
		require.True(t, compat.LastUsed(ref).After(before))
	}
	require.Equal(t, []string{compat.CacheMountKey, compat.CacheMountKey}, keys)
	require.False(t, compat.IsCacheMount(l.options.MetadataStore, parent.ID()))
	require.Len(t, must(compat.CacheMounts(ctx, records))(t), 2)
}

func TestAssumeAStepsBridgeLeadsToItsBuilds(t *testing.T) {
	w, _ := solve(t)
	require.Positive(t, w.sessionsAtExport.Load())
}

func TestAssumeAStepsMountsLeadToTheirSnapshots(t *testing.T) {
	l, ctx, sessions := newLab(t, "overlayfs", 0), t.Context(), session.NewGroup("one")
	records, tree := l.worker.CacheMgr, compat.SnapshotTree{Records: l.options.MetadataStore, Snapshots: l.options.Snapshotter}
	base := must(must(records.New(ctx, nil, nil))(t).Commit(ctx))(t)
	result := must(must(records.New(ctx, base, nil))(t).Commit(ctx))(t)
	names := []string{compat.FinalSnapshotOf(base), compat.FinalSnapshotOf(result)}
	require.Equal(t, names, tree.Ancestry(ctx, names[1]), "before the result has its snapshot")

	root := must(records.New(ctx, result, nil))(t)
	ref, group := compat.RefOf(container.MountWithSession(root, sessions))
	require.Equal(t, sessions, group)
	require.Equal(t, append(names, root.ID()), tree.Ancestry(ctx, compat.FinalSnapshotOf(ref)))
	require.Equal(t, names[1], must(l.options.Snapshotter.Stat(ctx, root.ID()))(t).Parent)

	require.Empty(t, tree.DiffID(ctx, names[1]))
	remotes := must(result.GetRemotes(ctx, true, cacheconfig.RefConfig{Compression: compression.New(compression.Gzip)}, false, nil))(t)
	require.EqualValues(t, remotes[0].Descriptors[1].Annotations[labels.LabelUncompressed], tree.DiffID(ctx, names[1]))
}
