package integration

// These tests check that an export still succeeds if the server refuses what lazylayer adds to a cache.

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// limitedRegistry starts a front that refuses a cache manifest unless fits returns true.
func (s *scene) limitedRegistry(refuse fault, fits func(manifest ocispec.Manifest, text []byte) bool) string {
	return s.faultyFront(onlyWhile(func(r *http.Request) bool {
		if r.Method != http.MethodPut || !strings.Contains(r.URL.Path, "/cache/manifests/") {
			return false
		}
		text, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(text))
		var manifest ocispec.Manifest
		assert.NoError(s, json.Unmarshal(text, &manifest))
		return !fits(manifest, text)
	}, refuse))
}

func (s *scene) registryWithReferenceLimit(limit int) string {
	return s.limitedRegistry(refuseWith(harness.TooManyReferences), func(manifest ocispec.Manifest, _ []byte) bool {
		return len(manifest.Layers)+1 <= limit
	})
}

func TestARegistryThatLimitsReferencesGetsNoOriginals(t *testing.T) {
	s := newScene(t)
	front := s.registryWithReferenceLimit(12)
	dockerfile := "FROM " + s.ref("base") + "\n"
	for i := range 8 {
		dockerfile += fmt.Sprintf("RUN cat /proc/sys/kernel/random/uuid > /%d\n", i)
	}
	flags := append(harness.CacheFlags(front+"/cache", chunked), pushTo(s.ref("app"))...)
	archiving := append(harness.CacheFlags(front+"/cache", chunked), archiveFlags(t)...)
	require.Contains(t, s.buildAndStop(s.ours(), dockerfile, archiving...).Progress, "lazylayer: the cache is exported without the image's own blobs")
	s.buildAndStop(s.ours(), dockerfile, flags...)
	first := s.layersOf("app")
	for round, flags := range [][]string{flags, harness.CacheFlags(front+"/cache", chunked), flags} {
		requireLazyHit(t, s.buildAndStop(s.ours(), dockerfile+fmt.Sprint("RUN echo round ", round), flags...), fmt.Sprint("round ", round))
		require.Equal(t, first, s.layersOf("app")[:len(first)], "the image must keep its gzip layers")
	}
}

func TestARegistryThatLimitsSizeGetsNoProfilesAndThenNoIndexes(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	for _, c := range []struct{ refused, warning, ways string }{
		{"lazylayer.profile", "without its access profiles", "lazy lazy lazy lazy"},
		{tocAnnotation, "without its indexes", "streamed streamed streamed streamed"},
	} {
		front := s.limitedRegistry(refuseWith(harness.ManifestTooLarge), func(_ ocispec.Manifest, text []byte) bool { return !bytes.Contains(text, []byte(c.refused)) })
		require.Contains(t, s.buildAndStop(s.ours(), s.dockerfile(readBig), harness.CacheFlags(front+"/cache", chunked)...).Progress, c.warning)
		daemon := s.ours()
		requireLazyHit(t, s.build(daemon, printStamp, s.importFlags()...), stamp)
		require.Equal(t, c.ways, waysOf(statusOf(t, daemon)))
		s.buildAndStop(daemon, s.dockerfile(""), s.cacheFlags(chunked)...)
	}
}

func TestMountsStayIfDroppingProfilesCuresARefusal(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	front := s.limitedRegistry(answerWith(http.StatusRequestEntityTooLarge), func(_ ocispec.Manifest, text []byte) bool {
		return !bytes.Contains(text, []byte("lazylayer.profile"))
	})
	build := s.buildAndStop(s.ours(), s.dockerfile(readBig+mountStep("", "touch x")), harness.CacheFlags(front+"/cache", withMounts)...)
	require.Contains(t, build.Progress, "without its access profiles")
	require.Equal(t, []string{"/c"}, s.storedIDs("cache"))
}

func TestMountsAreDroppedOneAtATimeAndTheIndexesStay(t *testing.T) {
	s := newScene(t)
	// The config, five layers and the table of mounts leave room for two mounts of two blobs each.
	front := s.registryWithReferenceLimit(11)
	dockerfile := s.onBase(mountStep(",id=oldest", "echo 1 > x"), mountStep(",id=older", "echo 2 > x"), mountStep(",id=newest", "echo 3 > x"))
	build := s.buildAndStop(s.ours(), strings.ReplaceAll(dockerfile, "describe left", "echo $RANDOM $RANDOM > /own"), harness.CacheFlags(front+"/cache", withMounts)...)
	require.Contains(t, build.Progress, `cache mount "oldest" is not exported`)
	require.NotContains(t, build.Progress, "exported without")
	require.ElementsMatch(t, []string{"older", "newest"}, s.storedIDs("cache"))
	s.requireChunked(slices.DeleteFunc(s.cacheLayers(), func(blob ocispec.Descriptor) bool { return blob.Annotations[mountAnnotation] != "" }))
}

func TestALayerThatIsRefusedIsSentOnce(t *testing.T) {
	s := newScene(t)
	var puts atomic.Int32
	front := s.faultyFront(onlyWhile(func(r *http.Request) bool {
		if r.ContentLength > 20_000_000 {
			puts.Add(1)
		}
		return r.Method == http.MethodPatch || r.ContentLength > 20_000_000
	}, answerWith(http.StatusRequestEntityTooLarge)))
	build, err := s.ours().Build(s.dockerfile(mountStep("", "touch x")), harness.CacheFlags(front+"/cache", withMounts)...)
	requireFailure(t, build, err, "413")
	require.EqualValues(t, 1, puts.Load())
}

func TestACacheIsCutDownToTheSizeThatImportersAccept(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.onBase(mountStep(",id=a", "echo 1 > x"), mountStep(",id=b", "echo 2 > x")), harness.ExportFlags(s.ref("mounts"), withMounts)...)
	dockerfile := s.onBase(newStamp)
	s.buildAndStop(s.stock(), dockerfile, s.cacheFlags(usersFlags)...)
	// An export keeps a hit's links, so one long selector stands in for the thousands of steps that fill a real config.
	padded := must(s.registry.Manifest("cache", "latest"))(t).Manifest
	config := decode[cachetypes.CacheConfig](t, must(os.ReadFile(s.registry.BlobPath(padded.Config.Digest)))(t))
	step := config.Records[slices.IndexFunc(config.Records, func(r cachetypes.CacheRecord) bool { return len(r.Results) > 0 && len(r.Inputs) > 0 })]
	padding := strings.Repeat("x", 1<<20-400-int(padded.Config.Size))
	step.Inputs[0] = append(step.Inputs[0], cachetypes.CacheInput{Selector: padding, LinkIndex: step.Inputs[0][0].LinkIndex})
	padded.Config = must(s.registry.PutBlob("cache", padded.Config.MediaType, must(json.Marshal(config))(t)))(t)
	require.NoError(t, s.registry.PutManifest("cache", "latest", padded))

	flags := slices.Concat(s.importFlags(), harness.ImportFlags(s.ref("mounts")), harness.ExportFlags(s.ref("full"), withMounts))
	build := s.buildAndStop(s.ours(), dockerfile, flags...)
	cached, executed := s.buildAndStop(s.stock(), dockerfile, harness.ImportFlags(s.ref("full"))...).Runs()
	require.Equal(t, [2]int{1, 0}, [2]int{cached, executed})
	require.Contains(t, build.Progress, "importers accept")
}

func TestARegistryThatRefusesEveryManifestFailsTheExport(t *testing.T) {
	s := newScene(t)
	front := s.limitedRegistry(answerWith(http.StatusForbidden), func(ocispec.Manifest, []byte) bool { return false })
	build, err := s.ours().Build(s.smallDockerfile(""), harness.CacheFlags(front+"/cache", chunked)...)
	requireFailure(t, build, err, "403 Forbidden")
}

func putsOf(suffix string) func(*http.Request) bool {
	return func(r *http.Request) bool { return r.Method == http.MethodPut && strings.HasSuffix(r.URL.Path, suffix) }
}

func TestWhatWeAddToABucketIsOptional(t *testing.T) {
	s := newScene(t)
	b := s.startBucket()
	through := func(play fault) []string { return b.at(s.faultyFrontOf(b.Address, play)).flags(chunked) }
	requireWays := func(dockerfile, ways string) {
		t.Helper()
		daemon := s.ours()
		must(daemon.Build(dockerfile+"RUN echo last", "--import-cache", b.attributes))(t)
		require.Equal(t, ways, waysOf(statusOf(t, daemon)))
		require.NoError(t, daemon.Stop())
	}
	branch := func(name string) string { return "FROM " + s.ref("base") + "\nRUN echo " + name + " > /name\n" }

	s.buildAndStop(s.ours(), branch("a"), through(onlyWhile(putsOf(".lazylayer-v1"), answerWith(http.StatusForbidden)))...)
	requireWays(branch("a"), "lazy lazy lazy")

	// An export that fails before it writes its manifest leaves the cache unchanged.
	s.buildAndStop(s.ours(), branch("b"), b.flags(chunked)...)
	_, err := s.ours().Build(branch("c"), through(onlyWhile(putsOf("/manifests/buildkit"), answerWith(http.StatusForbidden)))...)
	require.Error(t, err)
	requireWays(branch("b"), "lazy lazy lazy")

	// Run a whole second export after this export writes its manifest, but before it writes its indexes.
	var hasWritten atomic.Bool
	other := s.ours()
	overtake := sync.OnceFunc(func() {
		_, err := other.Build(branch("e"), b.flags(chunked)...)
		assert.NoError(t, err)
	})
	s.buildAndStop(s.ours(), branch("d"), through(func(w http.ResponseWriter, r *http.Request, bucket http.Handler) {
		if hasWritten.Load() {
			overtake()
		}
		hasWritten.CompareAndSwap(false, putsOf("/manifests/buildkit")(r))
		bucket.ServeHTTP(w, r)
	})...)
	requireWays(branch("e"), "lazy lazy lazy")
}
