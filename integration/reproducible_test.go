package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// reproducibleSteps make the same two tars whenever they run.
const reproducibleSteps = `
RUN seq 100000 > /numbers && touch -d @1000 /numbers && echo ran
RUN echo last > /last && touch -d @2000 /last && echo ran
`

var withEpoch = []string{"--opt", "build-arg:SOURCE_DATE_EPOCH=1500"}

// pushSmallBase returns the FROM line of an image that adds no current time to a build: it has a history, and the
// mount points that a step would otherwise create.
func (s *scene) pushSmallBase() string {
	put := func(mediaType string, blob []byte) (ocispec.Descriptor, error) {
		if mediaType == ocispec.MediaTypeImageConfig {
			const entry = `{"created":"1970-01-01T00:01:00Z"}`
			blob = slices.Concat([]byte(`{"history":[`+entry+`,`+entry+`],`), blob[1:])
		}
		return s.registry.PutBlob("small", mediaType, blob)
	}
	mountPoints := harness.Tar(harness.Dir("dev", 0o755), harness.Dir("proc", 0o755), harness.Dir("sys", 0o755),
		harness.Dir("etc", 0o755), harness.File("etc/hosts", 0o644, nil), harness.File("etc/resolv.conf", 0o644, nil))
	settings := ocispec.ImageConfig{Env: []string{"PATH=/bin"}}
	manifest := must(harness.PutImage(put, runtime.GOARCH, settings, must(harness.BusyboxLayer())(s.T), mountPoints))(s.T)
	require.NoError(s, s.registry.PutManifest("small", "latest", manifest))
	return "FROM " + s.ref("small")
}

// manifestOf returns an image's manifest as text, which gives a readable diff where a digest would not.
func (s *scene) manifestOf(repository string) string {
	return string(must(json.MarshalIndent(must(s.registry.Manifest(repository, "latest"))(s.T), "", " "))(s.T))
}

func TestAReproducibleImageHasOneDigest(t *testing.T) {
	s := newScene(t)
	dockerfile := s.pushSmallBase() + reproducibleSteps
	s.buildAndStop(s.ours(), dockerfile, append(harness.ExportFlags(s.ref("no-output"), chunked), withEpoch...)...)
	variants := []string{"compression=zstd:chunked", "compression=zstd,compression-level=7", "compression=gzip,oci-mediatypes=false"}
	for _, name := range []string{"gzip", "zstd", "estargz", "uncompressed"} {
		for _, more := range []string{"", ",force-compression=true", ",rewrite-timestamp=true", ",force-compression=true,rewrite-timestamp=true"} {
			variants = append(variants, "compression="+name+more)
		}
	}
	for i, attributes := range variants {
		s.run(attributes, func(s *scene) {
			image, cache := fmt.Sprint("image-", i), s.ref(fmt.Sprint("cache-", i))
			ship := func(daemon *harness.Daemon, isHit bool, flags ...string) string {
				build := must(daemon.Build(dockerfile, slices.Concat(flags, withEpoch, pushTo(s.ref(image), attributes))...))(s.T)
				require.Equal(s, isHit, !build.Printed("ran"), build.Progress)
				return s.manifestOf(image)
			}
			oracle := s.stock
			if strings.Contains(attributes, "zstd") { // stock has another version of the encoder
				oracle = s.ours
			}
			want, first := ship(oracle(), false), s.ours()
			require.Equal(s, want, ship(first, false, harness.CacheFlags(cache, chunked)...), "the first build")
			require.Equal(s, want, ship(first, true), "the same daemon")
			require.Equal(s, want, ship(s.ours(), true, harness.CacheFlags(cache, chunked)...), "a hit")
			require.Equal(s, want, ship(s.ours(), true, harness.ImportFlags(s.ref("no-output"))...), "a hit on a build that had no output")
		})
	}
}

func TestEveryBackendKeepsAReproducibleImage(t *testing.T) {
	onEveryBackend(t, func(s *scene, b backend, cache testCache) {
		base := "ARG SOURCE_DATE_EPOCH=1500\n" + s.pushSmallBase()
		ship := func(options harness.DaemonOptions, steps, attributes string) (progress, manifest string) {
			flags := append(cache.forOneBuild().flags(chunked), pushTo(s.ref("app"), attributes)...)
			return s.buildAndStop(start(s.T, options), base+steps, flags...).Progress, s.manifestOf("app")
		}
		const forced = "compression=zstd,force-compression=true"
		_, want := ship(harness.DaemonOptions{}, reproducibleSteps, forced)
		own := s.layersOf("app")[2:]
		_, got := ship(lazinessOff, reproducibleSteps, forced)
		require.Equal(s, want, got)
		progress, _ := ship(harness.DaemonOptions{}, reproducibleSteps, "compression=zstd")
		require.Equal(s, own, s.layersOf("app")[2:])
		if !b.isLazy { // stock's own code, which keeps no annotations
			return
		}
		require.NotContains(s, progress, "downloading sha256:", "the cache has kept the image's own blobs")

		const step = "\nRUN touch -d @1000 /other"
		_, want = ship(harness.DaemonOptions{}, step, "compression=estargz")
		_, got = ship(lazinessOff, step, "compression=estargz")
		require.Equal(s, want, got)
	})
}

func TestStockShipsItsOwnImageFromAnUpgradedCache(t *testing.T) {
	onEveryBackend(t, func(s *scene, b backend, cache testCache) {
		// No image has the first stage, and the first export has no output.
		base := s.pushSmallBase()
		stages := base + " AS unshipped" + reproducibleSteps + base + "\nCOPY --from=unshipped /last /\n"
		flags := append(cache.forOneBuild().flags("ignore-error=false"), withEpoch...)
		stockShips := func(isHit bool, flags ...string) string {
			daemon := s.stock()
			final := must(daemon.Build(stages, slices.Concat(flags, withEpoch, pushTo(s.ref("final")))...))(s.T)
			other := s.buildAndStop(daemon, stages, slices.Concat(flags, withEpoch, pushTo(s.ref("other")), []string{"--opt", "target=unshipped"})...)
			require.Equal(s, isHit, !final.Printed("ran") && !other.Printed("ran"), final.Progress+other.Progress)
			return s.manifestOf("final") + s.manifestOf("other")
		}
		want := stockShips(false)
		s.buildAndStop(start(s.T, upgradingAll), stages, flags...)
		require.Equal(s, want, stockShips(true, cache.importFlags()...))

		// A lazy build exports the cache again.
		daemon := start(s.T, upgradingAll)
		b.requireHit(s.T, must(daemon.Build(stages+"RUN cat /last", flags...))(s.T), "last")
		if report := statusOf(s.T, daemon); b.isLazy {
			require.Equal(s, "lazy lazy lazy", waysOf(report))
		}
		require.NoError(s, daemon.Stop())
		require.Equal(s, want, stockShips(true, cache.importFlags()...))
	})
}

func TestAnUpgradedCacheOutlivesItsIndexedCopiesAndOpensInTheTools(t *testing.T) {
	s := newScene(t)
	flags := s.cacheFlags("ignore-error=false")
	stamp := stampOf(t, s.buildAndStop(start(t, upgradingAll), s.smallDockerfile(changedStep(0)), flags...))
	found := reported[cacheInspection](t, "inspect", s.ref("cache"))
	require.Len(t, found.Steps, 4)
	require.Equal(t, sizeOf(s.cacheLayers()), found.Sizes.Layers+found.Sizes.Originals)
	require.InEpsilon(t, found.Sizes.Layers, found.Sizes.Originals, 0.1)
	require.Equal(t, 5, strings.Count(printed(t, "inspect", "--layers", s.ref("cache")), " yes"))
	convert(t, s.ref("cache"), s.ref("converted"))
	require.Equal(t, digestsOf(s.cacheLayers()), digestsOf(s.layersOf("converted")))

	copies := slices.DeleteFunc(s.cacheLayers(), func(layer ocispec.Descriptor) bool { return layer.Annotations[tocAnnotation] == "" })
	for _, layer := range copies {
		require.NoError(t, os.Remove(s.registry.BlobPath(layer.Digest)))
	}
	require.True(t, s.buildAndStop(start(t, upgradingAll), s.smallDockerfile(changedStep(1)), flags...).Printed(stamp))
	build := s.buildAndStop(s.ours(), s.smallDockerfile(changedStep(2)), s.importFlags()...)
	requireLazyHit(t, build, stamp)
	require.Equal(t, 1, build.TimesDone("lazylayer: 4 layers mounted lazily"), build.Progress)
}

func TestAnUpgradedCacheStillForcesGzipForStock(t *testing.T) {
	s := newScene(t)
	flags := append(s.cacheFlags("force-compression=true"), pushTo(s.ref("zstd"), "compression=zstd")...)
	stamp := stampOf(t, s.buildAndStop(start(t, upgradingAll), s.smallDockerfile(changedStep(0)), flags...))
	requireLazyHit(t, s.buildAndStop(start(t, upgradingAll), s.smallDockerfile(changedStep(1)), flags...), stamp)
	require.True(t, s.buildAndStop(s.stock(), s.smallDockerfile(changedStep(2)), append(s.importFlags(), pushTo(s.ref("app"))...)...).Printed(stamp))
	require.NotContains(t, s.manifestOf("app"), "zstd")
}

func TestAnUpgradedCacheWithModeMinKeepsItsStepsAndTheirBlobs(t *testing.T) {
	s := newScene(t)
	flags := append(s.importFlags(), "--export-cache", "type=registry,ref="+s.ref("cache"))
	stamp := stampOf(t, s.buildAndStop(start(t, upgradingAll), s.smallDockerfile(changedStep(0)), flags...))
	var shipped [][]digest.Digest
	for round := range 2 {
		build := s.buildAndStop(start(t, upgradingAll), s.smallDockerfile(changedStep(1+round)), flags...)
		requireLazyHit(t, build, stamp)
		require.Equal(t, 1, build.TimesDone("lazylayer: 4 layers mounted lazily"), build.Progress)
		s.buildAndStop(s.stock(), s.smallDockerfile(""), append(s.importFlags(), pushTo(s.ref("app"))...)...)
		require.Equal(t, s.layersOf("base"), s.layersOf("app")[:2])
		require.NotContains(t, s.manifestOf("app"), "zstd")
		shipped = append(shipped, digestsOf(s.layersOf("app")))
	}
	require.Equal(t, shipped[0], shipped[1])
}
