package exporter

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/labels"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// chainOf returns blobs whose contents and titles are their names.
func chainOf(names ...string) *solver.Remote {
	chain := &solver.Remote{Provider: madeBlob{bytes.NewReader(make([]byte, 100))}}
	for _, name := range names {
		chain.Descriptors = append(chain.Descriptors, ocispec.Descriptor{
			MediaType: ocispec.MediaTypeImageLayerZstd, Digest: digest.FromString(name), Size: int64(len(name)),
			Annotations: map[string]string{ocispec.AnnotationTitle: name, labels.LabelUncompressed: digest.FromString(name).String()},
		})
	}
	return chain
}

// addSteps adds a step for each name. Each step's layer is on top of the one before.
func addSteps(t *testing.T, target solver.CacheExporterTarget, names ...string) {
	var deps [][]solver.CacheLink
	for i, name := range names {
		added, _, err := target.Add(digest.FromString("step "+name), deps, []solver.CacheExportResult{{Result: chainOf(names[:i+1]...)}})
		require.NoError(t, err)
		deps = [][]solver.CacheLink{{{Src: added, Selector: name}}}
	}
}

// fullPlan has two steps, an index and a profile on the base, an original, and the mounts "old" and "new".
func fullPlan(t *testing.T) plan {
	p := plan{isChunked: true, optional: []part{profilesPart, originalsPart, indexesPart, "old", "new"}}
	addSteps(t, &p, "base", "app")
	base := chunked.Announce(chainOf("base").Descriptors[0], chunked.Annotations(index.Ref{TOCDigest: digest.FromString("toc")}))
	p.profiles = map[digest.Digest]string{base.Digest: "profile"}
	p.annotations = map[digest.Digest]map[string]string{base.Digest: base.Annotations}
	p.records = append(p.records, blobRecord(originalsPart, digest.FromString("original"), chainOf("original")))
	for i, name := range []string{"old", "new"} {
		m := mount{part: part(name), number: i}
		for _, blob := range []string{name + " listing", name + " pack"} {
			m.records = append(m.records, blobRecord(m.part, digest.FromString(blob), chainOf(blob)))
		}
		p.mounts = append(p.mounts, m)
	}
	p.tableOf = func(kept []mount) (record, error) {
		name := "table of"
		for _, m := range kept {
			name += " " + string(m.part)
		}
		return blobRecord(required, digest.FromString("table"), chainOf(name)), nil
	}
	return p
}

// blobsOf returns the names of the blobs that a plan would write, with "+index" and "+profile" where they have one.
func blobsOf(t *testing.T, p plan) (names []string) {
	listing, err := p.listing(t.Context())
	require.NoError(t, err)
	for _, blob := range listing.Blobs {
		name := blob.Descriptor.Annotations[ocispec.AnnotationTitle]
		if chunked.Is(blob.Descriptor) {
			name += "+index"
		}
		if chunked.ProfileOf(blob.Descriptor) != "" {
			name += "+profile"
		}
		names = append(names, name)
	}
	slices.Sort(names)
	return names
}

func TestAPlanListsWhatStockWould(t *testing.T) {
	var ours plan
	stock := v1.NewCacheChains()
	for _, target := range []solver.CacheExporterTarget{&ours, stock} {
		addSteps(t, target, "base", "a", "b")
		addSteps(t, target, "base", "a", "c")
		_, isAdded, err := target.Add("random:0123", nil, []solver.CacheExportResult{{Result: chainOf("context")}})
		require.NoError(t, err)
		require.False(t, isAdded)
	}
	config, blobs, err := stock.Marshal(t.Context())
	require.NoError(t, err)
	listing, err := ours.listing(t.Context())
	require.NoError(t, err)
	want, _ := json.Marshal(config)
	got, _ := json.Marshal(listing.Config)
	require.Equal(t, string(want), string(got))
	require.ElementsMatch(t, slices.Collect(maps.Keys(blobs)), slices.Collect(maps.Keys(listing.Blobs)))
}

func TestCuttingAPlanLeavesTheOriginalWhole(t *testing.T) {
	whole, cause := fullPlan(t), errors.New("refused")
	all := []string{"app", "base+index+profile", "new listing", "new pack", "old listing", "old pack", "original", "table of old new"}
	noMounts := whole.without("old", cause).without("new", cause)
	lose := func(p plan, name string) plan { return p.withoutBlobs(lostBlobs{digest.FromString(name): cause}) }
	for name, c := range map[string]struct {
		plan plan
		want []string
	}{
		"no mounts":    {noMounts, []string{"app", "base+index+profile", "original"}},
		"no profiles":  {noMounts.without(profilesPart, cause), []string{"app", "base+index", "original"}},
		"no indexes":   {noMounts.without(indexesPart, cause), []string{"app", "base", "original"}},
		"no originals": {noMounts.without(originalsPart, cause), []string{"app", "base+index+profile"}},
		"a lost base":  {lose(noMounts, "base"), []string{"original"}},
		"a lost pack":  {lose(whole, "old pack"), []string{"app", "base+index+profile", "new listing", "new pack", "original", "table of new"}},
		"put back":     {noMounts.with("old").with("new"), all},
	} {
		require.Equal(t, c.want, blobsOf(t, c.plan), name)
	}
	require.Equal(t, all, blobsOf(t, whole))
}

// planBeside returns a plan that keeps another job's build. Both have the blob "base".
func planBeside(t *testing.T) plan {
	var other plan
	addSteps(t, &other, "base", "theirs")
	held, err := other.listing(t.Context())
	require.NoError(t, err)
	contents, err := sharedcache.Parse(held.Config)
	require.NoError(t, err)
	p := plan{isChunked: true, summary: &sharedcache.Summary{Used: time.Now()}, held: map[digest.Digest]ocispec.Descriptor{}}
	for blob, listed := range held.Blobs {
		p.held[blob] = listed.Descriptor
	}
	p.builds = []heldBuild{{"other", contents.Builds[0], slices.Collect(maps.Keys(p.held))}}
	p.own = map[digest.Digest]int64{digest.FromString("base"): 4, digest.FromString("ours"): 4}
	addSteps(t, &p, "base", "ours")
	return p
}

func TestAnotherBuildGoesOnlyIfItsBlobIsKnownToBeGone(t *testing.T) {
	whole := planBeside(t)
	require.Equal(t, []string{"base", "ours", "theirs"}, blobsOf(t, whole))
	require.Equal(t, []string{"base", "theirs"}, blobsOf(t, whole.withoutBlobs(lostBlobs{digest.FromString("base"): context.DeadlineExceeded})))
	require.Empty(t, blobsOf(t, whole.withoutBlobs(lostBlobs{digest.FromString("base"): errGone})))
}
