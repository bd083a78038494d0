package integration

import (
	"bytes"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

const profileAnnotation = "io.github.lazylayer.profile"

func TestProfileIsExportedAndPrefetched(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	before := s.bigLayer()
	require.Empty(t, before.Annotations[profileAnnotation])
	const readMiddle = "test ! -e /skip && dd if=/app/big bs=1M skip=8 count=8 status=none | tee /dev/null | wc -c"
	s.build(s.ours(), "RUN "+readMiddle, s.cacheFlags(chunked)...)
	profiled := s.bigLayer()
	require.Equal(t, before.Digest, profiled.Digest)
	require.NotEmpty(t, profiled.Annotations[profileAnnotation])

	// A build that mounts no layer exports the access profile unchanged.
	s.build(s.ours(), "", s.cacheFlags(chunked)...)
	require.Equal(t, profiled.Annotations[profileAnnotation], s.bigLayer().Annotations[profileAnnotation])

	var asked, askedBeforeTheRead atomic.Int64
	front := s.front(func(r *http.Request) {
		if first, last, ok := rangeOf(r, profiled.Digest); ok {
			asked.Add(last + 1 - first)
		}
	})
	awaitPrefetch := midStep(t, func() {
		for deadline := time.Now().Add(8 * time.Second); asked.Load() < 8<<20 && time.Now().Before(deadline); {
			time.Sleep(10 * time.Millisecond)
		}
		askedBeforeTheRead.Store(asked.Load())
	})
	requireLazyHit(t, s.build(s.ours(), "RUN "+awaitPrefetch+" && "+readMiddle, harness.ImportFlags(front+"/cache")...), "8388608")
	require.GreaterOrEqual(t, askedBeforeTheRead.Load(), int64(8<<20))
	require.Less(t, asked.Load(), int64(10<<20), "the file has 24 MB")

	require.True(t, s.build(s.stock(), printStamp, s.importFlags()...).Printed(stamp), "stock must import a cache with profiles")

	// A step with a different command prefetches nothing from that profile, and adds its own reads to the profile.
	asked.Store(0)
	const readEnd = "RUN sleep 1 && tail -c 1000000 /app/big | md5sum"
	s.buildAndStop(s.ours(), s.dockerfile(readEnd), harness.CacheFlags(front+"/cache", chunked)...)
	require.Less(t, asked.Load(), int64(3<<20))
	prefetched := func(step string) (chunks int) {
		profile := profiles.ForStep(s.bigLayer().Annotations[profileAnnotation], profiles.CommandOf([]string{strings.TrimPrefix(step, "RUN ")}))
		if profile == "" {
			return 0
		}
		return len(bytes.ReplaceAll(must(profiles.Decode(profile, len(s.indexOf(profiled).Chunks)))(t), []byte{0}, nil))
	}
	require.InDelta(t, 17, prefetched(readMiddle), 2)
	require.InDelta(t, 3, prefetched(readEnd), 1)

	// Chunks that a step no longer reads leave the profile after a few builds.
	for run := range 3 {
		require.NotZero(t, prefetched(readMiddle), "before run %d", run)
		s.buildAndStop(s.ours(), s.dockerfile(fmt.Sprintf("RUN touch /skip; %s || echo 10%d", readMiddle, run)), s.cacheFlags(chunked)...)
	}
	require.Zero(t, prefetched("touch /skip; "+readMiddle+" || echo"))
	require.NotZero(t, prefetched(readEnd))
}

func TestAFullyCachedBuildFetchesNoIndex(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	s.buildAndStop(s.ours(), s.dockerfile(printStamp), s.cacheFlags(chunked)...)
	s.link.TakeTraffic()
	_, executed := s.buildAndStop(s.ours(), s.dockerfile(printStamp), s.cacheFlags(chunked)...).Runs()
	require.Zero(t, executed)
	for _, request := range s.link.TakeTraffic().Requests {
		for _, layer := range s.cacheLayers() {
			require.False(t, request.Method == http.MethodGet && !isProbe(request.Range) && strings.Contains(request.URI, layer.Digest.Encoded()), "%v", request)
		}
	}
}

func TestCorruptProfilesCostOnlySpeed(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	s.build(s.ours(), printStamp, s.cacheFlags(chunked)...)
	cache := must(s.registry.Manifest("cache", "latest"))(t).Manifest
	ofAnotherLayer := cache.Layers[slices.IndexFunc(cache.Layers, func(layer ocispec.Descriptor) bool {
		return layer.Annotations[profileAnnotation] != ""
	})].Annotations[profileAnnotation]
	for i, layer := range cache.Layers {
		layer.Annotations[profileAnnotation] = []string{"v1:\x1b[2J", ofAnotherLayer, "v1:" + strings.Repeat("A", 100_000)}[i%3]
	}
	big := s.bigLayer().Digest
	cache.Layers[slices.IndexFunc(cache.Layers, func(layer ocispec.Descriptor) bool { return layer.Digest == big })].Annotations[profileAnnotation] = "v9:"
	require.NoError(t, s.registry.PutManifest("cache", "latest", cache))
	daemon := s.ours()
	requireLazyHit(t, s.build(daemon, "RUN cat /app/big | wc -c\n"+printStamp, s.cacheFlags(chunked)...), stamp)
	require.Contains(t, daemon.Log(), "is ignored: this release does not know its version")
	require.Regexp(t, `^v2:[A-Za-z0-9+/]{1,200}$`, s.bigLayer().Annotations[profileAnnotation])
}

func TestOnlyAStepsOwnReadsCanFailIt(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	// Pad both commands with the same words, so that the step that reads nothing matches the other step's profile.
	alike := func(step string) string {
		return "RUN " + step + " # one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
	}
	s.build(s.ours(), alike(carelessRead), s.cacheFlags(chunked)...)
	layer := s.bigLayer().Digest
	for offset := int64(10_000_000); offset < 12_000_000; offset += 200_000 {
		s.flipByte(layer, offset)
	}
	// A request this small shows that the prefetcher has hit a corrupt chunk.
	// Otherwise whole runs of chunks are requested.
	var metCorruption atomic.Bool
	front := s.front(func(r *http.Request) {
		if first, last, ok := rangeOf(r, layer); ok && first > 9_000_000 && last < 13_000_000 && last-first < 600_000 {
			metCorruption.Store(true)
		}
	})
	awaitWarmer := alike(midStep(t, func() {
		for deadline := time.Now().Add(time.Minute); !metCorruption.Load() && time.Now().Before(deadline); {
			time.Sleep(10 * time.Millisecond)
		}
	}) + " && sleep 1")
	daemon := s.ours()
	s.build(daemon, awaitWarmer, harness.ImportFlags(front+"/cache")...)
	require.True(t, metCorruption.Load())
	build, err := daemon.Build(s.dockerfile("RUN true; "+carelessRead), harness.ImportFlags(front+"/cache")...)
	requireFailure(t, build, err, "does not match its digest")
}

func rangeOf(r *http.Request, blob digest.Digest) (first, last int64, ok bool) {
	first, last, ok = wanted(r)
	return first, last, ok && strings.Contains(r.URL.Path, blob.Encoded())
}

func TestWarmingNeverUndoesAStepsChanges(t *testing.T) {
	s := newScene(t)
	const many = "RUN mkdir /many && for i in $(seq 1000 2999); do echo $i > /many/$i.js; done\n"
	s.build(s.ours(), many, s.cacheFlags(chunked)...)
	// The step changes two of every four files, possibly while the access profile is prefetching them.
	const change = `RUN cd /many && for i in $(seq 1000 4 2999); do read first < $i.js && rm $((i+1)).js && ` +
		`echo 0 > $((i+2)).js && read last < $((i+3)).js && test $first-$last = $i-$((i+3)) || exit 1; done && ` +
		`cat * | awk '{sum += $1} END {print NR, "files add up to", sum}'`
	requireLazyHit(t, s.build(s.ours(), many+change+" # without a profile", s.cacheFlags(chunked)...), "1500 files add up to 1999500")
	// This build puts every file into the profile, including the files that the step changes.
	requireLazyHit(t, s.build(s.ours(), many+`RUN echo "read $(cat /many/* | wc -l) files" # `+change, s.cacheFlags(chunked)...), "read 2000 files")
	requireLazyHit(t, s.build(s.ours(), many+change+" # with the profile", s.cacheFlags(chunked)...), "1500 files add up to 1999500")
}
