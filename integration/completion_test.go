package integration

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func awaitNative(t *testing.T, daemon *harness.Daemon, times int) {
	t.Helper()
	require.NoError(t, daemon.AwaitLog("every layer is a native directory", times, 2*time.Minute))
	require.Zero(t, lazyMounts(t, daemon))
	tarsOf(t, daemon, 0)
}

// describeRoot prints one digest of all cached files and their metadata.
const describeRoot = `RUN echo "root $( (find /app /base /bin /stamp* | sort | xargs stat -c '%N %f %u %g'; cat /app/* /base/*) | sha256sum)"`

var rootLine = regexp.MustCompile(`root [0-9a-f]{64}  -`)

func rootOf(t *testing.T, build harness.Build) string {
	t.Helper()
	line := rootLine.FindString(build.Progress)
	require.NotEmpty(t, line, build.Progress)
	return line
}

func TestIdleBuilderTurnsLayersNative(t *testing.T) {
	t.Parallel()
	cases := map[string]struct {
		attributes string
		rootful    bool
	}{"lazy": {chunked, false}, "streamed": {"compression=zstd", false}}
	if os.Geteuid() == 0 {
		rootful := cases["lazy"]
		rootful.rootful = true
		cases["rootful"] = rootful
	}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			stamp := s.fill(s.ours(), c.attributes)
			layers := s.cacheLayers()
			want := rootOf(t, s.build(s.stock(), describeRoot, s.importFlags()...))
			options := impatient(harness.DaemonOptions{Dir: tempDir(t), Rootful: c.rootful})
			daemon := start(t, options)
			s.link.TakeTraffic()
			requireLazyHit(t, s.build(daemon, printStamp, s.importFlags()...), stamp)
			awaitNative(t, daemon, 1)
			require.Less(t, s.link.TakeTraffic().BytesDown, sizeOf(layers)+2<<20)

			// From here on, builds must work without the registry cache.
			for _, layer := range layers {
				require.NoError(t, os.Remove(s.registry.BlobPath(layer.Digest)))
			}
			require.Equal(t, want, rootOf(t, s.build(daemon, describeRoot)))
			require.NoError(t, daemon.Stop())
			daemon = start(t, options)
			build := s.build(daemon, printStampAfterWrites, harness.CacheFlags(s.ref("again"), c.attributes)...)
			requireLazyHit(t, build, stamp)
			require.Zero(t, lazyMounts(t, daemon))
			require.Subset(t, indexesOf(must(s.registry.Manifest("again", "latest"))(t).Layers), indexesOf(layers))

			require.Greater(t, diskUsage(t, daemon), sizeOf(layers)+32_000_000, "garbage collection must count the extracted files")
		})
	}
}

// collectCache moves the cache's tag to another image, and runs the registry's garbage collection.
func (s *scene) collectCache() {
	assert.NoError(s, s.registry.PushImage("cache", ocispec.ImageConfig{}, harness.Tar(textFile("another"))))
	assert.NoError(s, s.registry.CollectGarbage())
}

func TestLongStepOutlivesItsCache(t *testing.T) {
	t.Parallel()
	for name, before := range map[string]string{"unread": "true", "mostly read": "cat /app/big > /dev/null"} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			root := s.fillAndDescribe()
			layers, big, daemon := s.cacheLayers(), s.bigLayer().Digest, s.impatient()
			collect := midStep(t, func() {
				// The cache has five layers, and this step does not use the last one.
				assert.NoError(t, daemon.AwaitLog(" is local", len(layers)-1, 2*time.Minute))
				assert.Equal(t, len(layers)-1, storedBlobs(daemon, layers))
				s.collectCache()
				assert.NoFileExists(t, s.registry.BlobPath(big))
			})
			flags := append(s.cacheFlags(chunked), pushTo(s.ref("app"))...)
			requireLazyHit(t, s.build(daemon, readAll(before+"; "+collect+";"), flags...), root)
			s.requireAllRead(s.ours(), s.address, root)
			require.Equal(t, "24000000 /app/big\n", s.runImage("app", "wc", "-c", "/app/big"))
		})
	}
}

func storedBlobs(daemon *harness.Daemon, layers []ocispec.Descriptor) (stored int) {
	for _, layer := range layers {
		if _, err := os.Stat(filepath.Join(daemon.StateDir, "lazylayer-v1/runc-stargz/content/blobs/sha256", layer.Digest.Encoded())); err == nil {
			stored++
		}
	}
	return stored
}

// retryText is the error text that docs/deployment.md tells pipelines to retry on.
const retryText = "lazylayer: a cached layer is no longer available; run the build again"

func TestACacheCollectedTooSoonFailsWithTheRetryText(t *testing.T) {
	t.Parallel()
	require.Contains(t, string(must(os.ReadFile("../docs/deployment.md"))(t)), "\n"+retryText+"\n")
	for name, c := range map[string]struct {
		after string
		flags func(*scene) []string
	}{
		"a step":     {"; " + carelessRead, (*scene).importFlags},
		"a copy":     {"\nFROM scratch\nCOPY --from=cached /app/big /", (*scene).importFlags},
		"the export": {"", func(s *scene) []string { return s.cacheFlags(chunked) }},
		"the push":   {"", func(s *scene) []string { return append(s.importFlags(), pushTo(s.ref("app"))...) }},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.fill(s.ours(), chunked)
			daemon, dockerfile := s.ours(), s.dockerfile("RUN "+midStep(t, sync.OnceFunc(s.collectCache))+c.after)
			build, err := daemon.Build(dockerfile, c.flags(s)...)
			requireFailure(t, build, err, retryText)
			must(daemon.Build(dockerfile, c.flags(s)...))(t)
		})
	}
}

func TestAStepFetchesOnlyWhatIsNewInARebuiltLayer(t *testing.T) {
	s := newScene(t)
	modules := []harness.TarEntry{harness.Dir("modules", 0o755)}
	for i := range 60 {
		modules = append(modules, harness.File("modules/"+strconv.Itoa(i), 0o644, harness.Content(uint64(i), 400_000)))
	}
	added := harness.File("modules/3a", 0o644, harness.Content(99, 2_000_000))
	busybox := must(harness.BusyboxLayer())(t)
	for name, layer := range map[string][]byte{"old": harness.Tar(modules...), "new": harness.Tar(slices.Insert(slices.Clone(modules), 4, added)...)} {
		require.NoError(t, s.registry.PushImage(name, ocispec.ImageConfig{}, busybox, layer))
		convert(t, s.ref(name), s.ref(name))
	}
	daemon := s.ours()
	must(daemon.Build("FROM " + s.ref("old") + "\nRUN true"))(t)
	awaitNative(t, daemon, 1)

	s.link.TakeTraffic()
	readAll := "FROM " + s.ref("new") + "\nRUN cat /modules/* | wc -c"
	requireLazyHit(t, must(daemon.Build(readAll))(t), "26000000")
	require.Equal(t, 1, lazyMounts(t, daemon), "a layer must be lazy on top of a native one")
	growth := sizeOf(must(s.registry.Manifest("new", "latest"))(t).Layers) - sizeOf(must(s.registry.Manifest("old", "latest"))(t).Layers)
	require.Less(t, s.link.TakeTraffic().BytesDown, growth+200_000)
	awaitNative(t, daemon, 2)
	requireLazyHit(t, must(daemon.Build(readAll+" && true"))(t), "26000000")
}

func TestPruneRemovesStreamedLayers(t *testing.T) {
	s := newScene(t)
	daemon := s.impatient()
	from := "FROM " + s.ref("base") + "\nRUN ls /base | xargs"
	must(daemon.Build(from))(t)
	pruneAll(t, daemon)
	requireLazyHit(t, must(daemon.Build(from))(t), "data deleted unread")
	awaitNative(t, daemon, 1)
	pruneAll(t, daemon)
}

// In each round, builds interrupt the background work at different moments.
func TestABuildThatInterruptsExtractionLeavesNoLayerOnFUSE(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	daemon := start(t, harness.DaemonOptions{Env: []string{"LAZYLAYER_TEST_DELAY=1ms"}})
	const done = "every layer is a native directory"
	for round := range 3 {
		before := strings.Count(daemon.Log(), done)
		s.build(daemon, printStamp, s.importFlags()...)
		for pause := time.Duration(round) * 10 * time.Millisecond; strings.Count(daemon.Log(), done) == before && pause < 2*time.Second; pause += 30 * time.Millisecond {
			time.Sleep(pause)
			must(daemon.Build("FROM scratch"))(t)
		}
		awaitNative(t, daemon, before+1)
		require.Equal(t, root, rootOf(t, s.build(daemon, readAll(""))))
		pruneAll(t, daemon)
	}
	require.NotContains(t, daemon.Log(), "stays on FUSE")
}

// buildx receives a step's error from the gateway and sends the error back as its build's result,
// so the retry text could be added twice.
func TestTheRetryTextReachesBuildxOnce(t *testing.T) {
	t.Parallel()
	for name, after := range map[string]string{"a step": "; " + carelessRead, "a copy": "\nFROM scratch\nCOPY --from=cached /app/big /"} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.fill(s.ours(), chunked)
			daemon, context := s.ours(), t.TempDir()
			dockerfile := s.dockerfile("RUN " + midStep(t, sync.OnceFunc(s.collectCache)) + after)
			require.NoError(t, os.WriteFile(context+"/Dockerfile", []byte(dockerfile), 0o644))
			buildx := must(harness.NewBuildxClient(must(host.Path(harness.Buildx))(t), t.TempDir(), daemon.Address))(t)
			output, err := buildx.Command("build", "--progress=plain", "--cache-from", "type=registry,ref="+s.ref("cache"), context).CombinedOutput()
			require.Error(t, err, "%s", output)
			_, lastWords, _ := strings.Cut(string(output), "\nERROR: ")
			require.Equal(t, 1, strings.Count(lastWords, retryText), "%s", output)
			require.Equal(t, 1, strings.Count(lastWords, "reading a lazy layer failed"), "%s", output)
		})
	}
}

func TestAnErrorsTextDoesNotEarnTheRetryText(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	// BuildKit's error quotes the step's command, and this command names a deleted layer.
	// The step fails for an unrelated reason, so the error must not have the retry text.
	failing := "RUN " + midStep(t, sync.OnceFunc(s.collectCache)) + "; exit 3 # input/output error in " + s.bigLayer().Digest.String()
	build, err := s.ours().Build(s.dockerfile(failing), s.importFlags()...)
	requireFailure(t, build, err, "exit code: 3")
	require.NotContains(t, build.Progress, retryText)
}
