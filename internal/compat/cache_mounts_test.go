package compat_test

import (
	"context"
	"testing"
	"time"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver/llbsolver/mounts"
	"github.com/moby/buildkit/solver/pb"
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
