package integration

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func pushTo(name string, attributes ...string) []string {
	return []string{"--output", strings.Join(append([]string{"type=image,push=true,name=" + name}, attributes...), ",")}
}

// archiveFlags write an image that is not pushed, so that a cache stores its originals.
func archiveFlags(t *testing.T) []string {
	return []string{"--output", "type=docker,dest=" + filepath.Join(t.TempDir(), "image.tar")}
}

func (s *scene) runImage(repository string, command ...string) string {
	return must(host.RunImage(s.registry, repository, command...))(s.T)
}

func (s *scene) layersOf(repository string) []ocispec.Descriptor {
	return must(s.registry.Manifest(repository, "latest"))(s.T).Layers
}

// smallSteps make two layers that differ whenever they run.
const smallSteps = `
RUN mkdir /app && head -c 1000000 /dev/urandom > /app/big && rm /base/deleted
RUN cat /proc/sys/kernel/random/uuid > /stamp
`

func (s *scene) smallDockerfile(rest string) string {
	return "FROM " + s.ref("base") + smallSteps + rest
}

// requireShippedAlike checks that two images have the same base layers, media types and annotations.
// The contents of the layers above the base may differ.
func requireShippedAlike(t *testing.T, stocks, ours []ocispec.Descriptor, baseLayers int) {
	t.Helper()
	require.Len(t, ours, len(stocks))
	require.Equal(t, stocks[:baseLayers], ours[:baseLayers])
	for i := range stocks {
		require.Equal(t, stocks[i].MediaType, ours[i].MediaType, "layer %d", i)
		require.Equal(t, stocks[i].Annotations, ours[i].Annotations, "layer %d", i)
	}
}

func TestTheShippedImageIsWhatStockShipsFromZstd(t *testing.T) {
	s := newScene(t)
	for name, c := range map[string]struct {
		firstPushes bool
		attributes  string
		options     harness.DaemonOptions
		// sameBlobs is how many layers keep their digests from build to build.
		sameBlobs int
	}{
		"after a build without output": {attributes: "oci-mediatypes=true"},
		"in a pipeline that pushes":    {firstPushes: true, attributes: "oci-mediatypes=true", sameBlobs: 4},
		"with Docker's media types":    {firstPushes: true, attributes: "oci-mediatypes=false", sameBlobs: 4},
		"forced to gzip":               {attributes: "compression=gzip,force-compression=true"},
		"forced to zstd":               {firstPushes: true, attributes: "compression=zstd,force-compression=true,oci-mediatypes=true"},
		"with laziness off":            {firstPushes: true, attributes: "oci-mediatypes=true", options: lazinessOff, sameBlobs: 4},
	} {
		s.run(name, func(s *scene) {
			pipeline := func(who string, daemon func() *harness.Daemon, compression string, hits int) (first, last []ocispec.Descriptor) {
				repository := who + "-" + digest.FromString(name).Encoded()[:8]
				flags := harness.CacheFlags(s.ref(repository+"-cache"), compression)
				pushing := append(slices.Clone(flags), pushTo(s.ref(repository), c.attributes)...)
				if !c.firstPushes {
					s.buildAndStop(daemon(), s.smallDockerfile(""), flags...)
				} else {
					s.buildAndStop(daemon(), s.smallDockerfile(""), pushing...)
					first = s.layersOf(repository)
				}
				for round := range hits {
					cached, _ := s.buildAndStop(daemon(), s.smallDockerfile("RUN echo "+strings.Repeat("x", round+1)+" > /last"), pushing...).Runs()
					require.Equal(s, 2, cached)
				}
				require.Equal(s, strings.Repeat("x", hits)+"\n", s.runImage(repository, "cat", "/last"))
				return first, s.layersOf(repository)
			}
			_, stocks := pipeline("stock", s.stock, "compression=zstd", 1)
			first, ours := pipeline("ours", func() *harness.Daemon { return start(s.T, c.options) }, chunked, 2)
			baseLayers := 2
			if strings.HasPrefix(c.attributes, "compression=zstd") {
				baseLayers = 0 // each daemon compresses the base layers differently
			}
			requireShippedAlike(s.T, stocks, ours, baseLayers)
			if c.sameBlobs > 0 {
				require.Equal(s, first, ours[:c.sameBlobs])
			}
		})
	}
}

func TestAnOriginalThatHasGoneIsMadeAgain(t *testing.T) {
	s := newScene(t)
	for name, firstOutput := range map[string][]string{"pushed": pushTo(s.ref("pushed")), "stored": archiveFlags(t)} {
		flags := append(harness.CacheFlags(s.ref(name+"-cache"), chunked), pushTo(s.ref(name))...)
		s.buildAndStop(s.ours(), s.smallDockerfile(""), append(harness.CacheFlags(s.ref(name+"-cache"), chunked), firstOutput...)...)
		s.buildAndStop(s.ours(), s.smallDockerfile(""), flags...)
		first := s.layersOf(name)
		require.NoError(t, os.Remove(s.registry.BlobPath(first[2].Digest)))
		s.buildAndStop(s.ours(), s.smallDockerfile("RUN true"), flags...)
		require.Equal(t, first, s.layersOf(name)[:4])
		require.FileExists(t, s.registry.BlobPath(first[2].Digest))
		require.Equal(t, name == "stored", slices.Contains(digestsOf(s.layersOf(name+"-cache")), first[2].Digest))
	}
}

func TestToolsAndOldBuildKitPassOverOriginals(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.smallDockerfile(""), append(s.cacheFlags(chunked), archiveFlags(t)...)...)
	s.buildAndStop(s.ours(), s.smallDockerfile(""), append(s.cacheFlags(chunked), pushTo(s.ref("app"))...)...)
	first := s.layersOf("app")
	require.Equal(t, 2, strings.Count(printed(t, "inspect", "--layers", s.ref("cache")), "original blob, kept for image outputs"))
	old := must(start(t, harness.DaemonOptions{Program: harness.OldBuildkitd}).Build(s.smallDockerfile(""), s.importFlags()...))(t)
	require.NotContains(t, old.Progress, "ERROR")
	convert(t, s.ref("cache"), s.ref("copy"))
	s.buildAndStop(s.ours(), s.smallDockerfile(""), append(harness.ImportFlags(s.ref("copy")), pushTo(s.ref("app"))...)...)
	require.Equal(t, first, s.layersOf("app"))
}

func TestS3CachesKeepOriginalsWithLazinessOff(t *testing.T) {
	s := newScene(t)
	flags := append(s.startBucket().flags("compression=zstd"), pushTo(s.ref("app"))...)
	s.buildAndStop(start(t, upgrading), s.smallDockerfile(""), flags...)
	first := s.layersOf("app")
	for round, options := range []harness.DaemonOptions{lazinessOff, upgrading} {
		s.buildAndStop(start(t, options), s.smallDockerfile(changedStep(round)), flags...)
		require.Equal(t, first, s.layersOf("app")[:4])
	}
}

func TestLocalCachesKeepOriginalsAndLinkedCopiesTheirBase(t *testing.T) {
	s := newScene(t)
	dockerfile := s.smallDockerfile("FROM " + s.ref("base") + "\nCOPY --link --from=0 /app /app\n")
	flags := append(localFlags(t.TempDir(), chunked), pushTo(s.ref("app"))...)
	s.buildAndStop(s.ours(), dockerfile, flags...)
	first := s.layersOf("app")
	elsewhere := startRegistry(t, t.TempDir())
	s.buildAndStop(s.ours(), dockerfile+"RUN true", append(flags, pushTo(elsewhere.Address+"/app")...)...)
	require.Equal(t, first, must(elsewhere.Manifest("app", "latest"))(t).Layers[:3])
	require.Equal(t, s.layersOf("base"), first[:2])
}

func TestOutputsFetchEachBlobWholeAndOnceAndExtractNothing(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	refusesMounts := s.front(func(r *http.Request) {
		if r.URL.Query().Has("mount") {
			r.URL.RawQuery = ""
		}
	})
	dir, second := t.TempDir(), startRegistry(t, t.TempDir())
	load := []string{"--output", "type=docker,dest=" + filepath.Join(dir, "image.tar")}
	for name, c := range map[string]struct {
		flags     []string
		downloads int
	}{
		"the cache's repository": {pushTo(s.ref("cache:image")), 0},
		"no mounts":              {pushTo(refusesMounts + "/unmounted"), 1},
		"a second registry":      {pushTo(second.Address + "/app"), 1},
		"load, and push":         {slices.Concat(load, pushTo(second.Address+"/both")), 1},
	} {
		daemon := s.ours()
		build := s.build(daemon, "", append(s.importFlags(), c.flags...)...)
		must(daemon.Build(s.dockerfile(""), append(s.importFlags(), c.flags...)...))(t)
		require.NoError(t, daemon.Stop())
		require.False(t, build.Extracted(), build.Progress)

		shipped, traffic := must(s.registry.Manifest("cache", "latest"))(t).Layers, s.link.TakeTraffic()
		shipped = slices.DeleteFunc(shipped, func(layer ocispec.Descriptor) bool {
			return slices.Contains(s.diffIDsOf(must(s.registry.Manifest("base", "latest"))(t)), digest.Digest(layer.Annotations[diffIDKey]))
		})
		shipped = append(shipped, s.layersOf("base")...)
		for _, layer := range shipped {
			whole := slices.DeleteFunc(slices.Clone(traffic.Requests), func(r harness.Request) bool {
				return r.Method != http.MethodGet || r.Range != "" || !strings.HasSuffix(r.URI, layer.Digest.String())
			})
			require.Len(t, whole, c.downloads, "%s: layer %s", name, layer.Digest)
		}
		require.Less(t, traffic.BytesDown, int64(c.downloads)*sizeOf(shipped)+300_000, name)
	}
	must(harness.Output(exec.Command("tar", "-xf", filepath.Join(dir, "image.tar"), "-C", dir)))(t)
	printed(t, "verify", "oci:"+dir)
	require.Equal(t, "24000000 /app/big\n", must(host.RunImage(second, "app", "wc", "-c", "/app/big"))(t))
}

func TestAnOutputsBlobsAreFetchedAtOnce(t *testing.T) {
	s := newScene(t)
	front, arm := s.frontForAllAtOnce(4)
	dockerfile := "FROM " + front + "/base" + smallSteps
	s.buildAndStop(s.ours(), dockerfile, harness.CacheFlags(front+"/cache", chunked)...)
	met := arm(append(s.layersOf("base"), s.cacheLayers()...))
	s.buildAndStop(s.ours(), dockerfile, append(harness.ImportFlags(front+"/cache"), "--output", "type=docker,dest="+filepath.Join(t.TempDir(), "image.tar"))...)
	require.True(t, met())
}

func TestOurImageAddsOnlyTheBinary(t *testing.T) {
	s := newScene(t)
	settings := ocispec.ImageConfig{Env: []string{"PATH=/usr/bin:/bin"}, User: "1000:1000", Entrypoint: []string{"rootlesskit", "buildkitd"}}
	require.NoError(t, s.registry.PushImage("buildkit", settings, must(harness.BusyboxLayer())(t), harness.Tar(
		harness.Dir("usr", 0o755), harness.Dir("usr/bin", 0o755), harness.File("usr/bin/buildkitd", 0o755, []byte("#!/bin/sh\necho stock\n")))))
	context := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(context, "lazylayerd"), must(os.ReadFile(must(host.Path(harness.Lazylayerd))(t)))(t), 0o600))
	must(s.stock().Build(string(must(os.ReadFile("../Dockerfile"))(t)), slices.Concat(
		[]string{"--local", "context=" + context, "--opt", "build-arg:BASE=" + s.ref("buildkit")}, pushTo(s.ref("ours"), "compression=uncompressed,oci-mediatypes=true"))...))(t)

	image := must(s.registry.Manifest("ours", "latest"))(t)
	require.Equal(t, s.layersOf("buildkit"), image.Layers[:len(image.Layers)-1])
	require.Equal(t, "usr/\nusr/bin/\nusr/bin/buildkitd\nusr/bin/lazylayerd\n", must(harness.Output(exec.Command("tar", "-tf", s.registry.BlobPath(image.Layers[2].Digest))))(t))
	config := decode[ocispec.Image](t, must(s.registry.Blob("ours", image.Config))(t)).Config
	require.Equal(t, []any{settings.Env, settings.User, settings.Entrypoint}, []any{config.Env, config.User, config.Entrypoint})
	require.Contains(t, s.runImage("ours", "buildkitd", "--version"), "(lazylayerd ")
}

func TestZstdThatAnOutputDidNotAskForIsNamedOrConverted(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.smallDockerfile(""), s.cacheFlags(chunked)...)
	const warning = "2 of the image's layers are zstd and not gzip, since a zstd:chunked cache made them. Give the output force-compression=true"
	var diffIDs []digest.Digest
	for _, c := range []struct {
		attributes, mediaType string
		warns                 bool
	}{
		{"oci-mediatypes=true", ocispec.MediaTypeImageLayerZstd, true},
		{"compression=zstd", ocispec.MediaTypeImageLayerZstd, false},
		{"oci-mediatypes=true,force-compression=true", ocispec.MediaTypeImageLayerGzip, false},
		{"oci-mediatypes=false", "application/vnd.docker.image.rootfs.diff.tar.gzip", false},
	} {
		build := s.buildAndStop(s.ours(), s.smallDockerfile(""), append(s.importFlags(), pushTo(s.ref("app"), c.attributes)...)...)
		require.Equal(t, c.warns, strings.Contains(build.Progress, warning), "%s:\n%s", c.attributes, build.Progress)
		image := must(s.registry.Manifest("app", "latest"))(t)
		require.Equal(t, digestsOf(s.layersOf("base")), digestsOf(image.Layers[:2]), c.attributes)
		for _, layer := range image.Layers[2:] {
			require.Equal(t, c.mediaType, layer.MediaType, c.attributes)
		}
		if diffIDs == nil {
			diffIDs = s.diffIDsOf(image)
		}
		require.Equal(t, diffIDs, s.diffIDsOf(image))
		require.Contains(t, s.runImage("app", "wc", "-c", "/app/big"), "1000000")
	}
}
