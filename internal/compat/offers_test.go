package compat_test

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/compat"
)

func TestAssumeOnlyOneSnapshotterNameGetsOffers(t *testing.T) {
	for name, want := range map[string]int{compat.SnapshotterName: 2, "overlayfs": 0} {
		l := newLab(t, name, 2)
		l.used(l.layers(2))
		require.Len(t, l.offers, want, name)
	}
}

func TestAssumeOffersComeLowestFirstWithHints(t *testing.T) {
	l := newLab(t, compat.SnapshotterName, 3)
	chain, toc := l.layers(3), digest.FromString("index")
	chain[1].Annotations[estargz.TOCJSONDigestAnnotation] = toc.String()
	l.used(chain, "b", "a")

	require.Len(t, l.offers, 3)
	require.True(t, compat.IsOfferKey("buildkit/7/"+l.offers[0].key))
	require.Equal(t, []string{"", l.offers[0].name, l.offers[1].name}, []string{l.offers[0].parent, l.offers[1].parent, l.offers[2].parent})
	want := compat.Hints{Reference: cacheRef, Blob: chain[1].Digest, TOCDigest: toc, Above: []digest.Digest{chain[2].Digest}, Sessions: []string{"a", "b"}}
	require.Equal(t, want, l.offers[1].Hints)
	require.Empty(t, l.offers[2].Above)
	require.Empty(t, l.writers, "an accepted layer is not downloaded")
}

func TestAssumeADeclinedLayerIsExtractedWithAllAboveIt(t *testing.T) {
	l := newLab(t, compat.SnapshotterName, 1)
	chain := l.layers(3)
	l.used(chain)
	require.Len(t, l.offers, 2)
	applied := slices.DeleteFunc(l.events, func(event string) bool { return !strings.HasPrefix(event, "apply ") })
	require.Equal(t, []string{"apply " + chain[1].Digest.String(), "apply " + chain[2].Digest.String()}, applied)
}

func TestAssumeASnapshotsNameCoversTheDiffIDAndTheIndex(t *testing.T) {
	l := newLab(t, compat.SnapshotterName, 2)
	chain, toc := l.layers(2), digest.FromString("index")
	chain[1].Annotations[estargz.TOCJSONDigestAnnotation] = toc.String()
	l.used(chain)
	plain, indexed := l.offers[0], l.offers[1]
	require.True(t, compat.IsNamedAfter(plain.name, "", diffIDOf(chain[0])))
	require.True(t, compat.IsNamedAfter(indexed.name, plain.name, diffIDOf(chain[1]), toc))
	require.False(t, compat.IsNamedAfter(indexed.name, plain.name, diffIDOf(chain[1])))
	require.False(t, compat.IsNamedAfter(indexed.name, "", diffIDOf(chain[1]), toc))
}

func TestAssumeAStepsResultIsNotNamedLikeALayer(t *testing.T) {
	l := newLab(t, compat.SnapshotterName, 0)
	must(l.worker.CacheMgr.New(t.Context(), nil, nil))(t)
	var names []string
	require.NoError(t, l.options.Snapshotter.Walk(t.Context(), func(_ context.Context, info snapshots.Info) error {
		names = append(names, info.Name)
		return nil
	}))
	require.NotEmpty(t, names)
	require.False(t, slices.ContainsFunc(names, compat.IsLayerSnapshot), names)
}

func TestAssumeHintsPrecedeEachUseOfARemoteSnapshot(t *testing.T) {
	l := newLab(t, compat.SnapshotterName, 1)
	chain := l.layers(1)
	ref := l.used(chain, "first")
	l.updates = nil
	must(l.worker.CacheMgr.New(t.Context(), ref, session.NewGroup("second")))(t)
	require.Equal(t, compat.Hints{Reference: cacheRef, Blob: chain[0].Digest, Sessions: []string{"second"}}, l.updates[0])
	require.Zero(t, l.updates[len(l.updates)-1], "the last clears them")
}

func TestAssumeTheRemoteLabelKeepsARecordLazyThoughItsBlobIsStored(t *testing.T) {
	l := newLab(t, compat.SnapshotterName, 1)
	chain := l.layers(1)
	ref := l.used(chain)
	l.storeBlob(chain[0])
	_, err := l.worker.CacheMgr.Get(t.Context(), ref.ID(), nil)
	require.ErrorAs(t, err, new(cache.NeedsRemoteProviderError))

	below := l.options.Snapshotter.(notingSnapshotter).Snapshotter
	must(below.Update(t.Context(), snapshots.Info{Name: l.offers[0].name}, "labels"))(t)
	must(l.worker.CacheMgr.Get(t.Context(), ref.ID(), nil))(t)
}

func TestAssumeAWholeChainIsAskedAfterBeforeItsDownloads(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	chain := l.layers(3)
	l.used(chain)
	asked := map[digest.Digest]bool{}
	for _, event := range l.events {
		switch verb, subject, _ := strings.Cut(event, " "); verb {
		case "stat":
			for _, record := range must(compat.RecordsOf(t.Context(), l.options.MetadataStore, subject))(t) {
				asked[record.Layer.Digest] = true
			}
		case "write":
			require.True(t, asked[digest.Digest(subject)], l.events)
		case "apply":
			require.Len(t, asked, len(chain), l.events)
		}
	}
	require.Len(t, l.writers, len(chain))
}
