package integration

// These tests follow an image's new layers: how they are compressed, when they are pushed, and where they are stored.

import (
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/client/llb"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// randomLayer makes a layer of 6 MB that does not compress, and that differs whenever the step runs.
const randomLayer, randomSize = "RUN head -c 6000000 /dev/urandom > /random\n", 6_000_000

func TestAnImageIsPushedWhileLaterStepsRunAndAFailedBuildMovesNoTag(t *testing.T) {
	s := newScene(t)
	var sent uploads
	image := s.faultyFront(sent.count) + "/app"
	private := s.onBase("RUN head -c 20000000 /dev/urandom > /secret && touch /public\n")
	dockerfile := private + s.onBase("COPY --from=0 /public /\n", randomLayer, "RUN "+sent.await(t, 2))
	daemon := s.ours()
	build, err := daemon.Build(dockerfile+" && exit 7", append(s.cacheFlags(chunked), pushTo(image)...)...)
	requireFailure(t, build, err, "exit code: 7")
	require.InDelta(t, randomSize, sent.bytes.Load(), 100_000, "the other stage's layer is not the image's")
	_, err = s.registry.Manifest("app", "latest")
	require.Error(t, err)

	must(daemon.Build(dockerfile, pushTo(image)...))(t)
	require.Equal(t, "6000000 /random\n", s.runImage("app", "wc", "-c", "/random"))
}

func TestAnImageIsPushedAsStockDoesIfItsEarlyUploadsFail(t *testing.T) {
	s := newScene(t)
	for name, play := range map[string]fault{
		"refused": answerWith(http.StatusMethodNotAllowed), "reset": afterAMegabyte(reset), "unanswered": takeAndHang,
	} {
		s.run(name, func(s *scene) {
			front := s.faultyFront(onlyWhile(isPatch, play))
			s.buildAndStop(s.ours(), s.onBase(strings.ReplaceAll(randomLayer, "6000000", "40000000")), pushTo(front+"/"+name)...)
			require.Equal(s, "40000000 /random\n", s.runImage(name, "wc", "-c", "/random"))
		})
	}
}

// oddFiles gives the same tars whenever it runs. It has each kind of entry, in new directories and in changed ones.
const oddFiles = `
RUN mkdir -p /new/sub/empty /old/deep /old/kept && cd /new && seq 600000 > large && for i in $(seq 300); do seq $i > sub/$i; done && \
    touch none ../old/gone ../old/deep/a sub/$(printf 'x%.0s' $(seq 120)) sub/$(printf '\377') .wh.odd && ln sub/7 sub/7-too && \
    ln sub/9 z && ln -s large link && mkfifo pipe && chown 12:34 sub/5 && chmod 6755 sub/5 && chmod 0 sub/6 && echo 1 > sub-x && \
    find /new /old -exec touch -h -d @1000 {} +
RUN cd /old && rm -r gone deep && mkdir -p deep/first/a deep/second kept/added && seq 9 > deep/first/a/f && seq 8 > deep/second/f && \
    seq 7 > deep/z && seq 6 > kept/added/f && seq 5 > kept/z && find /old -exec touch -h -d @2000 {} +
`

func TestAnImagesGzipIsOrdinaryAndTheSameOnAnyNumberOfCores(t *testing.T) {
	s := newScene(t)
	dockerfile := s.pushSmallBase() + oddFiles
	s.buildAndStop(s.stock(), dockerfile, pushTo(s.ref("stocks"))...)
	stocks := must(s.registry.Manifest("stocks", "latest"))(t)
	var first []ocispec.Descriptor
	for i, options := range []harness.DaemonOptions{
		{Env: []string{"GOMAXPROCS=1"}}, {Env: []string{"GOMAXPROCS=7"}}, lazinessOff, {Config: "[worker.oci]\nsnapshotter = 'native'\n"},
	} {
		s.buildAndStop(start(t, options), dockerfile, pushTo(s.ref("app"))...)
		image := must(s.registry.Manifest("app", "latest"))(t)
		for j, diffID := range s.diffIDsOf(image) {
			archive := must(harness.Output(exec.Command("gzip", "-d", "--stdout", s.registry.BlobPath(image.Layers[j].Digest))))(t)
			require.Equal(t, diffID, digest.FromString(archive))
		}
		require.NotEqual(t, stocks.Layers[2].Digest, image.Layers[2].Digest)
		if i == 0 {
			first = image.Layers
		}
		if options.Config == "" { // without overlayfs, stock has other tars too
			require.Equal(t, s.diffIDsOf(stocks), s.diffIDsOf(image))
			require.Equal(t, first, image.Layers)
		}
	}
	s.buildAndStop(s.ours(), dockerfile, pushTo(s.ref("app"), "compression-level=0")...)
	require.Greater(t, s.layersOf("app")[2].Size, 2*first[2].Size)
}

func TestAReproducibleImageHasStocksBytesAfterABuildThatWasNot(t *testing.T) {
	s := newScene(t)
	dockerfile := s.pushSmallBase() + reproducibleSteps
	s.buildAndStop(s.stock(), dockerfile, pushTo(s.ref("stocks"))...)
	for i, cacheAttributes := range []string{chunked, "compression=gzip"} {
		for j, asking := range []string{"source-date-epoch=1500", "rewrite-timestamp=true"} {
			s.run(cacheAttributes+","+asking, func(s *scene) {
				image, cache := fmt.Sprint("app-", i, "-", j), harness.CacheFlags(s.ref(fmt.Sprint("cache-", i, "-", j)), cacheAttributes)
				first := s.ours()
				must(first.Build(dockerfile, append(pushTo(s.ref(image)), cache...)...))(s.T)
				require.NotEqual(s, s.layersOf("stocks"), s.layersOf(image))
				for _, daemon := range []*harness.Daemon{s.ours(), s.ours(), first} {
					build := s.buildAndStop(daemon, dockerfile, append(pushTo(s.ref(image), asking), cache...)...)
					require.False(s, build.Printed("ran"), build.Progress)
					require.Equal(s, digestsOf(s.layersOf("stocks")), digestsOf(s.layersOf(image)))
				}
			})
		}
	}
}

// buildctl has no flag for the version, so this test is a client itself.
func TestAnImageWithACompatibilityVersionHasStocksBytes(t *testing.T) {
	s := newScene(t)
	content := llb.Mkfile("/file", 0o644, []byte(strings.Repeat("text\n", 100_000)), llb.WithCreatedTime(time.Unix(1000, 0)))
	definition := must(llb.Scratch().File(content).Marshal(t.Context()))(t)
	layersOf := func(daemon *harness.Daemon, version int) []ocispec.Descriptor {
		builder := must(client.New(t.Context(), daemon.Address))(t)
		defer builder.Close()
		output := client.ExportEntry{Type: client.ExporterImage, Attrs: map[string]string{"name": s.ref("app"), "push": "true"}}
		must(builder.Solve(t.Context(), definition, client.SolveOpt{Exports: []client.ExportEntry{output}, CompatibilityVersion: version}, nil))(t)
		return s.layersOf("app")
	}
	want := layersOf(s.stock(), 30)
	require.Equal(t, want, layersOf(s.ours(), 30))
	require.NotEqual(t, want, layersOf(s.ours(), 0))
}

func TestNoBlobIsSentTwice(t *testing.T) {
	s := newScene(t)
	for name, c := range map[string]struct {
		cache, attributes, alias, image string
		copies                          int64
	}{
		"chunked":  {"chunked-cache", chunked, "-mirror", "", 2},
		"gzip":     {"gzip-cache", "compression=gzip", "-mirror", "", 1},
		"together": {"together:cache", "compression=gzip", "-mirror", "", 1},
		"lazy":     {"lazy-cache", chunked, ":two", "," + chunked, 1},
	} {
		s.run(name, func(s *scene) {
			var sent uploads
			// BuildKit sends both outputs' config at once, and the registry loses sight of a blob while it stores it again.
			var turn sync.Mutex
			front := s.faultyFront(firstOf(sent.count, func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
				if r.Method != http.MethodPatch {
					turn.Lock()
					defer turn.Unlock()
				}
				registry.ServeHTTP(w, r)
			}))
			output := []string{"--output", fmt.Sprintf(`type=image,push=true,"name=%s/%s,%[1]s/%[2]s%s"%s`, front, name, c.alias, c.image)}
			output = append(output, pushTo(front+"/"+name+":other"+c.image)...)
			dockerfile := "FROM scratch\nCOPY --from=0 /random /\n"
			s.buildAndStop(s.ours(), s.onBase(randomLayer)+dockerfile,
				append(output, "--export-cache", "type=registry,ref="+front+"/"+c.cache+","+c.attributes)...)
			require.InDelta(s, c.copies*randomSize, sent.bytes.Load(), 100_000)
		})
	}
}

func isGzip(layer ocispec.Descriptor) bool { return strings.HasSuffix(layer.MediaType, "gzip") }

func TestACacheStoresAnOriginalOnlyIfNoRepositoryHasIt(t *testing.T) {
	s := newScene(t)
	dockerfile := s.onBase(randomLayer)
	ship := func(flags ...string) harness.Traffic {
		s.link.TakeTraffic()
		s.buildAndStop(s.ours(), dockerfile, append(s.cacheFlags(chunked), flags...)...)
		return s.link.TakeTraffic()
	}
	ship(pushTo(s.ref("app"))...)
	first := s.layersOf("app")
	require.False(t, slices.ContainsFunc(s.cacheLayers(), isGzip))

	ship() // a build without an image passes the note on
	traffic := ship(pushTo(s.ref("app"))...)
	require.Equal(t, first, s.layersOf("app"))
	require.Less(t, traffic.BytesDown+traffic.BytesUp, int64(200_000))

	ship(pushTo(s.ref("other"))...)
	require.Equal(t, first, s.layersOf("other"), "the layer is compressed again, to the same blob")
	require.False(t, slices.ContainsFunc(s.cacheLayers(), isGzip))

	ship("--output", "type=docker,dest="+filepath.Join(t.TempDir(), "image.tar"))
	require.Contains(t, digestsOf(s.cacheLayers()), first[2].Digest)
	ship(pushTo(s.ref("app"))...)
	require.Contains(t, digestsOf(s.cacheLayers()), first[2].Digest, "the next archive needs it again")
}

// largestBlobOf returns the size of the largest blob in a stopped daemon's content store.
func largestBlobOf(t *testing.T, daemon *harness.Daemon) (size int64) {
	stores := must(filepath.Glob(daemon.StateDir + "/lazylayer-v1/*/content"))(t)
	require.Len(t, stores, 1)
	require.NoError(t, filepath.Walk(stores[0], func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			size = max(size, info.Size())
		}
		return err
	}))
	return size
}

// repeatingSteps give the same layer whatever the round, and then a layer that has the round.
func (s *scene) repeatingSteps(round int, end string) string {
	return s.pushSmallBase() + fmt.Sprintf(`
RUN : %d && mkdir /a && seq 1000000 > /a/numbers && echo %s > /a/z && touch -d @1000 /a/* /a && echo ran
RUN echo %[1]d > /round
`, round, end)
}

func TestAStepThatGivesTheSameLayerAgainCompressesAndSendsNothing(t *testing.T) {
	onEveryBackend(t, func(s *scene, b backend, cache testCache) {
		var sent uploads
		output := pushTo(s.faultyFront(sent.count) + "/app")
		s.buildAndStop(s.ours(), s.repeatingSteps(0, "same"), append(cache.forOneBuild().flags(chunked), output...)...)
		first := s.layersOf("app")
		for round := 1; round <= 2; round++ {
			daemon, before := s.ours(), sent.bytes.Load()
			build := s.buildAndStop(daemon, s.repeatingSteps(round, "same"), append(cache.forOneBuild().flags(chunked), output...)...)
			require.True(s, build.Printed("ran"), build.Progress)
			require.Equal(s, first[:3], s.layersOf("app")[:3])
			if b.isLazy {
				require.Less(s, sent.bytes.Load()-before, int64(20_000))
				require.Less(s, largestBlobOf(s.T, daemon), int64(100_000))
			}
		}
		last := s.layersOf("app")
		build := s.buildAndStop(s.ours(), s.repeatingSteps(2, "same"), append(cache.forOneBuild().flags(chunked), output...)...)
		require.False(s, build.Printed("ran"), build.Progress)
		require.Equal(s, "1000000 /a/numbers\n2\n", s.runImage("app", "sh", "-c", "wc -l /a/numbers; cat /round"))
		require.Equal(s, last, s.layersOf("app"))
	})
}

func TestALayerThatOnlyStartsAlikeOrThatCannotBeReusedIsCompressed(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.repeatingSteps(0, "same"), append(s.cacheFlags(chunked), pushTo(s.ref("app"))...)...)
	first := s.layersOf("app")
	merged := strings.Replace(s.repeatingSteps(1, "same"), "RUN echo 1", "COPY --link --from="+s.ref("small")+" /etc /linked\nRUN echo 1", 1)
	for name, c := range map[string]struct {
		dockerfile, repository, attributes string
		flags                              []string
	}{
		"another end":        {s.repeatingSteps(1, "other"), "app", "", nil},
		"no cache":           {s.repeatingSteps(1, "same"), "app", "", []string{"--no-cache"}},
		"another repository": {s.repeatingSteps(1, "same"), "other", "", nil},
		"below a merge":      {merged, "app", "", nil},
		"a zstd image":       {s.repeatingSteps(1, "same"), "app", ",compression=zstd", nil},
	} {
		daemon := s.ours()
		flags := slices.Concat(s.importFlags(), harness.ExportFlags(s.ref("next"), chunked), pushTo(s.ref(c.repository)+c.attributes), c.flags)
		s.buildAndStop(daemon, c.dockerfile, flags...)
		require.Greater(t, largestBlobOf(t, daemon), int64(100_000), name)
		require.Equal(t, name != "another end" && c.attributes == "", first[2].Digest == s.layersOf(c.repository)[2].Digest, name)
		_, executed := s.buildAndStop(s.ours(), c.dockerfile, harness.ImportFlags(s.ref("next"))...).Runs()
		require.Zero(t, executed, name)
	}
}

func TestARepeatedLayerIsInEveryKindOfExportAndInLaterBuilds(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.repeatingSteps(0, "same"), append(s.cacheFlags(chunked), pushTo(s.ref("app"))...)...)
	first, daemon, dockerfile := s.layersOf("app"), s.ours(), s.repeatingSteps(1, "same")
	must(daemon.Build(dockerfile, slices.Concat(s.cacheFlags(chunked), harness.ExportFlags(s.ref("plain"), "compression=gzip"),
		withProvenance, pushTo(s.ref("app")))...))(t)
	shipped, named := s.layersAndProvenanceOf("app")
	require.Equal(t, digestsOf(first[:3]), shipped[:3])
	require.ElementsMatch(t, shipped, named)
	requireShipsThem := func(daemon *harness.Daemon, flags ...string) {
		build := s.buildAndStop(daemon, dockerfile, append(flags, pushTo(s.ref("later"))...)...)
		require.False(t, build.Printed("ran"), build.Progress)
		require.Equal(t, shipped, digestsOf(s.layersOf("later")))
	}
	requireShipsThem(daemon)
	requireShipsThem(s.stock(), harness.ImportFlags(s.ref("plain"))...)

	dockerfile = s.repeatingSteps(2, "same")
	s.buildAndStop(s.ours(), dockerfile, slices.Concat(s.importFlags(), []string{"--export-cache", "type=inline"}, pushTo(s.ref("app")))...)
	shipped = digestsOf(s.layersOf("app"))
	requireShipsThem(s.stock(), harness.ImportFlags(s.ref("app"))...)
}

func TestARepeatIsFoundInAnotherStageAndInAnUpgradedCache(t *testing.T) {
	s := newScene(t)
	for name, c := range map[string]struct {
		options    harness.DaemonOptions
		attributes string
	}{
		"chunked": {attributes: chunked}, "upgraded": {harness.DaemonOptions{Env: []string{"LAZYLAYER_UPGRADE_CACHE=on"}}, "ignore-error=false"},
	} {
		flags := append(harness.CacheFlags(s.ref(name), c.attributes), pushTo(s.ref("app"))...)
		dockerfile := func(round int) string {
			return s.repeatingSteps(round, "same") + "FROM scratch\nCOPY --from=0 /round /\n"
		}
		s.buildAndStop(start(t, c.options), dockerfile(0), flags...)
		s.link.TakeTraffic()
		daemon := start(t, c.options)
		s.buildAndStop(daemon, dockerfile(1), flags...)
		require.Less(t, s.link.TakeTraffic().BytesUp, int64(50_000), name)
		require.Less(t, largestBlobOf(t, daemon), int64(100_000), name)
		build := s.buildAndStop(s.stock(), s.repeatingSteps(1, "same")+"RUN wc -l /a/numbers", harness.ImportFlags(s.ref(name))...)
		require.True(t, build.Printed("1000000 /a/numbers") && !build.Printed("ran"), build.Progress)
	}
}

func TestAContextThatTheFrontendUnpacksIsNotPushed(t *testing.T) {
	s := newScene(t)
	var sent uploads
	dockerfile := s.onBase("RUN true\nRUN " + sent.await(t, 1))
	archive := harness.Tar(harness.File("Dockerfile", 0o644, []byte(dockerfile)), harness.File("secret", 0o600, harness.Content(1, 3<<20)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(archive) }))
	defer server.Close()
	arguments := []string{"build", "--frontend=dockerfile.v0", "--opt", "context=" + server.URL + "/context.tar"}
	must(harness.Output(s.ours().Buildctl(append(arguments, pushTo(s.faultyFront(sent.count)+"/app")...)...)))(t)
	require.Less(t, sent.bytes.Load(), int64(100_000))
}
