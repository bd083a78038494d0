package compat_test

import (
	"context"
	"testing"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/worker/base"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// claimingStore says that it has every blob.
type claimingStore struct{ content.Store }

func (claimingStore) Info(_ context.Context, blob digest.Digest) (content.Info, error) {
	return content.Info{Digest: blob, Size: 1234}, nil
}

func TestAssumeABlobsInfoDecidesWhatIsMeasuredAndWhatSurvives(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	ref, honest := l.hit(l.layers(1)), l.options.ContentStore.Store
	survivesAStart := func() bool {
		must(base.NewWorker(t.Context(), l.options))(t)
		_, ok := l.options.MetadataStore.Get(ref.ID())
		return ok
	}
	require.Zero(t, l.sizeOf(ref))
	l.options.ContentStore.Store = claimingStore{honest}
	require.EqualValues(t, 1234, l.sizeOf(ref))
	require.True(t, survivesAStart())
	l.options.ContentStore.Store = honest
	require.False(t, survivesAStart())
}

func TestAssumeARecordIsFoundByItsBlobsAndTheirIndexes(t *testing.T) {
	l := newLab(t, compat.SnapshotterName, 0)
	chain, toc := l.layers(2), digest.FromString("index")
	hasRecord := func(tocDigest digest.Digest) bool {
		return compat.Stack{}.With(chain[0].Digest, diffIDOf(chain[0]), "").With(chain[1].Digest, diffIDOf(chain[1]), tocDigest).HasRecord(t.Context(), l.worker.CacheMgr)
	}
	require.False(t, hasRecord(""))
	plain := l.hit(chain)
	require.Equal(t, []bool{true, false}, []bool{hasRecord(""), hasRecord(toc)})
	require.Equal(t, plain.ID(), l.hit(chain).ID())
	chain[1].Annotations[estargz.TOCJSONDigestAnnotation] = toc.String()
	require.NotEqual(t, plain.ID(), l.hit(chain).ID())
	require.True(t, hasRecord(toc))
}

func TestAssumeAnImportedCacheCanBeTakenApart(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	key, layer := digest.FromString("key"), l.layers(1)[0]
	imported := must(remotecache.NewImporter(l.source).Resolve(t.Context(), l.cacheOf(key, layer, 0), "id", l.worker))(t)
	parts := compat.PartsOf(solver.NewCombinedCacheManager([]solver.CacheManager{imported, imported}, nil))
	require.Len(t, parts, 2)
	require.Len(t, must(compat.Combine(t.Context(), parts).Query(nil, 0, key, 0))(t), 1)

	var result solver.CacheResult
	require.NoError(t, parts[0].Keys.WalkResults(compat.RootRecordDigest(key).String(), func(found solver.CacheResult) error {
		result = found
		return nil
	}))
	for _, wanted := range []compression.Config{{Type: compression.Gzip}, {Type: compression.Gzip, Force: true}, {Type: compression.Zstd}} {
		remotes := must(parts[0].Results.LoadRemotes(t.Context(), result, &wanted, nil))(t)
		require.Equal(t, len(remotes) == 1, compat.FitsCompression([]ocispec.Descriptor{layer}, wanted), "%v", wanted)
	}
}
