package integration

// These tests use a cache's copy of a base image in builds that have no hit on that image.

import (
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// fetchedOf counts the requests for some blobs' bytes.
func fetchedOf(traffic harness.Traffic, layers []ocispec.Descriptor) (count int) {
	for _, request := range traffic.Requests {
		isOf := func(layer ocispec.Descriptor) bool {
			return strings.HasSuffix(request.URI, "/blobs/"+layer.Digest.String())
		}
		if request.Method == http.MethodGet && slices.ContainsFunc(layers, isOf) {
			count++
		}
	}
	return count
}

func TestABaseIsLazyIfACacheHasItsLayers(t *testing.T) {
	onEveryBackend(t, func(s *scene, b backend, cache testCache) {
		dockerfile := func(word string) string {
			return s.onBase("RUN echo "+word+" > /word\n") + s.onBase("COPY --from=0 /word /\n")
		}
		s.buildAndStop(s.ours(), dockerfile("one"), cache.forOneBuild().flags(chunked)...)
		for _, word := range []string{"two", "three"} {
			s.link.TakeTraffic()
			build := s.buildAndStop(s.ours(), dockerfile(word), append(cache.forOneBuild().flags(chunked), pushTo(s.ref("app"))...)...)
			require.Equal(s, b.isLazy, fetchedOf(s.link.TakeTraffic(), s.layersOf("base")) == 0, build.Progress)
			require.Equal(s, s.layersOf("base"), s.layersOf("app")[:2])
			require.Equal(s, word+"\n", s.runImage("app", "cat", "/word"))
		}
	})
}

func TestOnlyTheLayersThatACacheLacksComeFromTheImage(t *testing.T) {
	s := newScene(t)
	require.NoError(t, s.registry.PushImage("newer", ocispec.ImageConfig{}, must(harness.BusyboxLayer())(t), harness.Tar(textFile("new"))))
	for name, options := range map[string]harness.DaemonOptions{chunked: {}, "ignore-error=false": {Env: []string{"LAZYLAYER_UPGRADE_CACHE=on"}}} {
		s.buildAndStop(start(t, options), s.onBase("RUN true"), harness.ExportFlags(s.ref("cache"), name)...)
		s.link.TakeTraffic()
		build := s.buildAndStop(s.ours(), "FROM "+s.ref("newer")+"\nRUN cat /new", append(s.importFlags(), pushTo(s.ref("app"))...)...)
		requireLazyHit(t, build, "new")
		layers, traffic := s.layersOf("newer"), s.link.TakeTraffic()
		require.Zero(t, fetchedOf(traffic, layers[:1]))
		require.Equal(t, layers, s.layersOf("app")[:2])
	}
}

func TestABaseWhoseCopyHasGoneComesFromTheImage(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.onBase("RUN true"), s.cacheFlags(chunked)...)
	require.NoError(t, os.Remove(s.registry.BlobPath(s.bigLayer().Digest)))
	build := s.buildAndStop(s.ours(), s.onBase("RUN cat /base/deleted && echo"), s.cacheFlags(chunked)...)
	require.True(t, build.Printed("x"), build.Progress)
	require.Contains(t, build.Progress, "lazylayer: the cache's copy of this image cannot be used")
}

// forgeCache exports a cache whose layers claim to be those of the image "honest", but have another /who.
func (s *scene) forgeCache() {
	for _, name := range []string{"honest", "forged"} {
		layer := harness.Tar(harness.File("who", 0o644, []byte(name+"\n")))
		require.NoError(s, s.registry.PushImage(name, ocispec.ImageConfig{}, must(harness.BusyboxLayer())(s.T), layer))
	}
	s.buildAndStop(s.ours(), "FROM "+s.ref("forged")+"\nRUN true", s.cacheFlags(chunked)...)
	diffIDOf := func(name string) digest.Digest { return s.diffIDsOf(must(s.registry.Manifest(name, "latest"))(s.T))[1] }
	manifest := must(s.registry.Manifest("cache", "latest"))(s.T).Manifest
	for _, layer := range manifest.Layers {
		if layer.Annotations[diffIDKey] == diffIDOf("forged").String() {
			layer.Annotations[diffIDKey] = diffIDOf("honest").String()
		}
	}
	require.NoError(s, s.registry.PutManifest("cache", "latest", manifest))
}

func TestACacheCannotPassOtherFilesOffAsABaseToBuildsThatDidNotImportIt(t *testing.T) {
	s := newScene(t)
	s.forgeCache()
	honest, other := "FROM "+s.ref("honest")+"\n", "FROM "+s.ref("base")+"\n"
	ways := map[string]string{
		"the image":     honest,
		"a step":        honest + "RUN touch /made\n",
		"a copy":        honest + "FROM scratch\nCOPY --from=0 /who /\n",
		"a linked copy": honest + other + "COPY --link --from=0 /who /\n",
		"a mount":       "FROM " + s.ref("honest") + " AS first\n" + other + "RUN --mount=from=first,target=/m cp /m/who /\nRUN touch /made\n",
	}
	for _, name := range slices.Sorted(maps.Keys(ways)) {
		s.run(name, func(s *scene) {
			who := func(daemon *harness.Daemon, flags ...string) string {
				dir := s.TempDir()
				must(daemon.Build(ways[name], append(flags, "--output", "type=local,dest="+dir)...))(s.T)
				return string(must(os.ReadFile(dir + "/who"))(s.T))
			}
			options := harness.DaemonOptions{Dir: tempDir(s.T)}
			daemon := start(s.T, options)
			require.Equal(s, "forged\n", who(daemon, s.importFlags()...), "the test's premise")
			if name != "a step" {
				require.NoError(s, daemon.Stop())
				daemon = start(s.T, options)
			}
			require.Equal(s, "honest\n", who(daemon))
		})
	}
	s.run("no cache", func(s *scene) {
		build := s.buildAndStop(s.ours(), honest+"RUN cat /who", append(s.importFlags(), "--no-cache")...)
		require.True(s, build.Printed("honest"), build.Progress)
	})
	s.run("a build that shares the image", func(s *scene) {
		daemon := s.ours()
		var shared harness.Build
		var err error
		meanwhile := midStep(s.T, func() { shared, err = daemon.Build(honest + "RUN cat /who") })
		require.True(s, must(daemon.Build(honest+"RUN cat /who && "+meanwhile, s.importFlags()...))(s.T).Printed("forged"))
		requireFailure(s.T, shared, err, "another cache's copy", "it has other files than the image")
		require.False(s, shared.Printed("forged"), shared.Progress)
	})
}

func TestStepsOnAnHonestCopyAreHitsForBuildsThatDidNotImportIt(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.onBase("RUN true"), s.cacheFlags(chunked)...)
	daemon := s.ours()
	stamp := stampOf(t, s.build(daemon, "", s.importFlags()...))
	require.NotContains(t, s.build(daemon, "RUN true", s.importFlags()...).Progress, "lazylayer: checking")
	later := s.build(daemon, printStamp)
	require.True(t, later.Printed(stamp), later.Progress)
	require.Contains(t, later.Progress, "lazylayer: checking")
}

func TestProvenanceAndOtherCachesNameTheImagesOwnBase(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.onBase("RUN true"), s.cacheFlags(chunked)...)
	s.buildAndStop(s.ours(), s.smallDockerfile(""), slices.Concat(s.importFlags(), pushTo(s.ref("app")), withProvenance,
		harness.ExportFlags(s.ref("plain"), "compression=gzip"), []string{"--export-cache", "type=inline"})...)
	layers, named := s.layersAndProvenanceOf("app")
	require.Equal(t, digestsOf(s.layersOf("base")), layers[:2])
	require.ElementsMatch(t, layers, named)
	require.ElementsMatch(t, layers, digestsOf(s.layersOf("plain")))
	_, executed := s.buildAndStop(s.stock(), s.smallDockerfile(""), harness.ImportFlags(s.ref("app"))...).Runs()
	require.Zero(t, executed)
}
