package integration

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestCacheHitStartsTheNextStepAtOnce(t *testing.T) {
	s := newScene(t)
	require.NotZero(t, host.UID)
	stamp := s.fill(s.ours(), chunked)
	layers := s.cacheLayers()
	require.Len(t, layers, 4)

	// Each round starts with empty state, and imports the cache that the previous round exported.
	for round := range 10 {
		daemon := s.ours()
		build := s.build(daemon, fmt.Sprintf(`RUN echo %d && echo "stamp $(cat /stamp-link)" && tail -n 1 /app/numbers && sha256sum /base/data && ls /base | xargs`, round),
			s.cacheFlags(chunked)...)
		cached, executed := build.Runs()
		require.Equal(t, [2]int{2, 1}, [2]int{cached, executed}, build.Progress)
		requireLazyHit(t, build, stamp)
		for _, line := range []string{"100000", digest.FromBytes(baseData).Encoded() + "  /base/data", "data unread"} {
			require.True(t, build.Printed(line), "%q is not in:\n%s", line, build.Progress)
		}
		require.Equal(t, 4, lazyMounts(t, daemon))

		traffic := s.link.TakeTraffic()
		require.Less(t, traffic.BytesDown, int64(4<<20), "the step read 2.3 MB of a 35 MB cache")
		require.Less(t, traffic.BytesUp, int64(64<<10))
		for _, request := range traffic.Requests {
			for _, layer := range layers {
				if strings.Contains(request.URI, layer.Digest.Encoded()) {
					require.Equal(t, http.MethodGet, request.Method, "a layer was sent again")
					require.NotEmpty(t, request.Range, "a layer was downloaded whole")
				}
			}
		}
		require.NoError(t, daemon.Stop())
		require.True(t, daemon.State().Success(), daemon.Log())
		require.Subset(t, indexesOf(s.cacheLayers()), indexesOf(layers))
		requireNoFileNamed(t, daemon.StateDir, "busybox", "unread", "big", "stamp")
	}
}

func indexesOf(layers []ocispec.Descriptor) (all []string) {
	for _, layer := range layers {
		all = append(all, fmt.Sprint(layer.Digest, layer.Annotations[tocAnnotation], layer.Annotations["io.github.lazylayer.tail-size"]))
	}
	return all
}

func requireNoFileNamed(t *testing.T, dir string, names ...string) {
	t.Helper()
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if os.IsPermission(err) { // overlayfs's work directories are not readable
			return nil
		}
		require.False(t, err == nil && slices.Contains(names, entry.Name()), "%s was extracted", path)
		return err
	}))
}

func TestOneRequestFetchesEachIndexAndAShellsFiles(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	layers := s.cacheLayers()
	s.build(s.ours(), "RUN true", s.cacheFlags(chunked)...)
	requests := map[digest.Digest]int{}
	for _, request := range s.link.TakeTraffic().Requests {
		if !isProbe(request.Range) {
			requests[digest.Digest(filepath.Base(request.URI))]++
		}
	}
	var counts []int
	for _, layer := range layers {
		counts = append(counts, requests[layer.Digest])
	}
	slices.Sort(counts)
	require.Equal(t, []int{1, 1, 1, 2}, counts)
}

func TestStockImportsOurCache(t *testing.T) {
	t.Parallel()
	for name, attributes := range map[string]string{"image manifest": chunked, "index": "compression=zstd:chunked,image-manifest=false"} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			stamp := s.fill(s.ours(), attributes)
			manifest := must(s.registry.Manifest("cache", "latest"))(t)
			layers := manifest.Layers
			if name == "index" {
				layers = manifest.Manifests[:len(manifest.Manifests)-1]
			}
			require.Len(t, layers, 4)
			s.requireChunked(layers)

			stock := s.stock()
			cached, executed := s.build(stock, "", s.importFlags()...).Runs()
			require.Equal(t, [2]int{2, 0}, [2]int{cached, executed})
			require.True(t, s.build(stock, printStamp, s.cacheFlags("compression=zstd")...).Printed(stamp))
			// Stock's export has dropped our annotation, but kept the layers.
			requireLazyHit(t, s.build(s.ours(), "RUN true\n"+`RUN echo "stamp $(cat /stamp)"`, s.importFlags()...), stamp)
		})
	}
}

func TestStocksCacheIsAHitAndThenBecomesLazy(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ theirs, mode string }{{"compression=zstd", "max"}, {"compression=zstd,force-compression=true", "min"}} {
		t.Run(c.mode, func(t *testing.T) {
			s := newScene(t)
			stamp := s.fill(s.stock(), c.theirs)
			daemon := s.ours()
			build := s.build(daemon, printStamp, append(s.importFlags(), "--export-cache", "type=registry,ref="+s.ref("cache")+",mode="+c.mode+","+chunked)...)
			require.True(t, build.Printed(stamp), build.Progress)
			require.Contains(t, daemon.Log(), "it has no zstd:chunked index")
			s.requireChunked(s.cacheLayers())
			requireLazyHit(t, s.build(s.ours(), "RUN true\n"+printStamp, s.importFlags()...), stamp)
		})
	}
}

func TestCompressionAttributes(t *testing.T) {
	s := newScene(t)
	sizeAt := func(level string) (total int64) {
		must(s.ours().Build("FROM "+s.ref("base")+"\nRUN true", harness.ExportFlags(s.ref("cache"), "compression=zstd:chunked,compression-level="+level)...))(t)
		for _, layer := range s.cacheLayers() {
			total += layer.Size
		}
		return total
	}
	require.Less(t, sizeAt("9"), sizeAt("1"))
	daemon := s.ours()
	for _, wrong := range []string{"compression-level=fast", "force-compression=false", "oci-mediatypes=maybe"} {
		_, err := daemon.Build("FROM scratch", s.cacheFlags("compression=zstd:chunked,"+wrong)...)
		key, _, _ := strings.Cut(wrong, "=")
		require.ErrorContains(t, err, key)
	}
}

func TestExportToAnotherRegistryCarriesTheLayers(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	elsewhere := "type=registry,ref=" + startRegistry(t, t.TempDir()).Address + "/copy"
	s.build(s.ours(), "RUN true", append(s.importFlags(), "--export-cache", elsewhere+",mode=max,"+chunked)...)
	requireLazyHit(t, s.build(s.ours(), printStamp, "--import-cache", elsewhere), stamp)
}

func TestBuildsShareALongLivedDaemon(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	daemon := s.ours()
	builds := make([]harness.Build, 4)
	var group errgroup.Group
	for i := range builds {
		group.Go(func() (err error) {
			// Give each build a different layer, because the registry cannot accept the same blob
			// from two builds at once.
			builds[i], err = daemon.Build(s.dockerfile(fmt.Sprintf(`RUN echo %d > /own && cat /app/big | wc -c && echo "stamp $(cat /stamp)"`, i)), s.cacheFlags(chunked)...)
			return err
		})
	}
	require.NoError(t, group.Wait())
	for _, build := range builds {
		requireLazyHit(t, build, stamp)
	}
	require.Less(t, s.link.TakeTraffic().BytesDown, int64(27<<20), "a file of 24 MB was fetched more than once")
	requireLazyHit(t, s.build(daemon, printStamp, s.cacheFlags(chunked)...), stamp)
	s.requireChunked(s.cacheLayers())
}

func TestAHundredLayers(t *testing.T) {
	s := newScene(t)
	tars := [][]byte{must(harness.BusyboxLayer())(t)}
	for i := range 99 {
		tars = append(tars, harness.Tar(harness.File(fmt.Sprint("parts/", i), 0o644, []byte("line\n"))))
	}
	require.NoError(t, s.registry.PushImage("tall", ocispec.ImageConfig{}, tars...))
	convert(t, s.ref("tall"), s.ref("tall"))
	requireLazyHit(t, must(s.ours().Build("FROM "+s.ref("tall")+"\nRUN cat /parts/* | wc -l", s.cacheFlags(chunked)...))(t), "99")
}

// daemonless builds with BuildKit's buildctl-daemonless.sh, on empty state.
// variables holds shell assignments that set BUILDKITD. The buildkitd on the PATH is a symlink to the program linked.
func (s *scene) daemonless(linked harness.Program, variables, rest string, flags ...string) harness.Build {
	s.Helper()
	dir := tempDir(s.T)
	script := filepath.Join(dir, "buildctl-daemonless.sh")
	require.NoError(s, os.WriteFile(script, must(harness.DaemonlessScript(host.Checkout))(s.T), 0o755))
	for name, program := range map[string]harness.Program{"buildkitd": linked, "lazylayerd": harness.Lazylayerd, "buildctl": harness.Buildctl} {
		require.NoError(s, os.Symlink(must(host.Path(program))(s.T), filepath.Join(dir, name)))
	}
	return s.daemonlessFrom(dir, variables, rest, flags...)
}

// daemonlessFrom is like daemonless, but takes the script and the programs from the directory bin.
func (s *scene) daemonlessFrom(bin, variables, rest string, flags ...string) harness.Build {
	s.Helper()
	dir := tempDir(s.T)
	command := host.Command(slices.Concat([]string{"sh", "-c", variables + ` buildctl-daemonless.sh "$@"`, "sh"}, must(harness.BuildArguments(dir, s.dockerfile(rest)))(s.T), flags)...)
	command.Env = slices.Concat(command.Env, onlyLoopback, []string{"HOME=" + dir, "XDG_RUNTIME_DIR=" + dir, "PATH=" + bin + ":" + os.Getenv("PATH") + ":/usr/sbin"})
	output, err := command.CombinedOutput()
	require.NoError(s, err, "%s", output)
	require.DirExists(s, filepath.Join(dir, ".local/share/buildkit"))
	return harness.Build{Progress: string(output)}
}

func TestDaemonlessScript(t *testing.T) {
	s := newScene(t)
	run := func(daemon, rest string) harness.Build {
		return s.daemonless(harness.Lazylayerd, fmt.Sprintf("BUILDKITD=%q", daemon), rest, s.cacheFlags(chunked)...)
	}
	stamp := stampOf(t, run("lazylayerd buildkitd", ""))
	requireLazyHit(t, run("lazylayerd buildkitd", printStamp), stamp)
	requireLazyHit(t, run("buildkitd", "RUN true\n"+printStamp), stamp)
}

func TestOtherWaysToRun(t *testing.T) {
	t.Parallel()
	ways := map[string]harness.DaemonOptions{
		"one thread": {Env: []string{"GOMAXPROCS=1"}},
	}
	if os.Geteuid() == 0 {
		ways["rootful"] = harness.DaemonOptions{Rootful: true}
	}
	for name, options := range ways {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			stamp := s.fill(start(t, options), chunked)
			requireLazyHit(t, s.build(start(t, options), printStampAfterWrites, s.cacheFlags(chunked)...), stamp)
		})
	}
}

// printStampAfterWrites changes files first, so that the daemon itself must read lazy layers to compute the diff.
const printStampAfterWrites = "RUN touch -r /app/numbers /app/numbers && rm -r /base\n" + printStamp

func TestOutputsAreTheSameAsStocks(t *testing.T) {
	s := newScene(t)
	const moreSteps = `
RUN rm /app/big && mkdir -p /d/old && chown 12:34 /d && chmod 2750 /d && mkfifo /d/pipe && ln -s /app /d/link
RUN rm -r /d/old && mkdir /d/old && echo new > /d/old/file && mv /base/data /d/moved
`
	const consumers = `
RUN --mount=type=cache,from=cached,source=/d,target=/c --mount=from=cached,source=/app,target=/m cat /c/old/file /m/numbers > /read
FROM cached
COPY --from=reader /read /read
COPY --link --from=cached /d /linked
RUN echo more >> /app/numbers && rm -r /linked/old
`
	cached := s.dockerfile(moreSteps)
	must(s.ours().Build(cached, s.cacheFlags(chunked)...))(t)
	listing := func(daemon *harness.Daemon) (string, harness.Build) {
		return filesOf(t, daemon, cached+"FROM cached AS reader"+consumers, append(s.importFlags(), "--opt", "build-arg:SOURCE_DATE_EPOCH=1")...)
	}
	want, _ := listing(s.stock())
	daemon := s.ours()
	got, build := listing(daemon)
	require.Contains(t, got, "linked/moved")
	require.Equal(t, want, got)
	require.False(t, build.Extracted(), build.Progress)

	// An image built on lazy layers must be complete, so check that stock can run it from another registry.
	image := startRegistry(t, t.TempDir()).Address + "/app"
	must(daemon.Build(cached+"RUN true", append(s.importFlags(), "--output", "type=image,push=true,name="+image)...))(t)
	require.True(t, must(s.stock().Build("FROM "+image+"\nRUN cat /d/old/file"))(t).Printed("new"))
}

func describeTar(t *testing.T, path string) (text string) {
	archive := tar.NewReader(bytes.NewReader(must(os.ReadFile(path))(t)))
	for {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return text
		}
		require.NoError(t, err)
		text += fmt.Sprintf("%c %s %q %o %d:%d %s\n", h.Typeflag, h.Name, h.Linkname, h.Mode, h.Uid, h.Gid, must(digest.FromReader(archive))(t))
	}
}
