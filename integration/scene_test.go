package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var host *harness.Host

func TestMain(m *testing.M) {
	var err error
	if host, err = harness.NewHost(); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	status := m.Run()
	for _, stop := range sharedServerStops {
		if err := stop(); err != nil {
			fmt.Println(err)
			status = 1
		}
	}
	os.Exit(status)
}

var sharedServerStops []func() error

// startedOnce returns the one server that all tests share, for a program that takes seconds to start.
func startedOnce[Server interface{ Kill() error }](start func(dir string) (Server, error)) func() (Server, error) {
	stop := func() error { return nil }
	sharedServerStops = append(sharedServerStops, func() error { return stop() })
	return sync.OnceValues(func() (server Server, _ error) {
		dir, err := host.TempDir()
		if err != nil {
			return server, err
		} else if server, err = start(dir); err != nil {
			return server, errors.Join(err, host.RemoveAll(dir))
		}
		stop = func() error { return errors.Join(server.Kill(), host.RemoveAll(dir)) }
		return server, nil
	})
}

const (
	chunked          = "compression=zstd:chunked,compression-level=1"
	tocAnnotation    = "containerd.io/snapshot/stargz/toc.digest"
	podmanAnnotation = "io.github.containers.zstd-chunked.manifest-checksum"
	diffIDKey        = "containerd.io/uncompressed"
)

// onlyLoopback keeps the tests off the network, so that a mistyped name is not looked up on Docker Hub. Go sends all
// requests except those for loopback to the proxy address, where nothing listens. The last two variables stop the cloud
// SDKs from contacting a metadata service.
var onlyLoopback = []string{"HTTP_PROXY=127.0.0.1:1", "HTTPS_PROXY=127.0.0.1:1", "AWS_EC2_METADATA_DISABLED=true", "AZURE_TOKEN_CREDENTIALS=EnvironmentCredential"}

// baseData is a file in the base image's second layer.
var baseData = harness.Content(1, 1<<20)

// steps make two layers. /stamp differs whenever they run, which tells a hit from a rebuild.
const steps = `
RUN mkdir /app && head -c 24000000 /dev/urandom > /app/big && seq 100000 > /app/numbers && rm /base/deleted
RUN cat /proc/sys/kernel/random/uuid > /stamp && echo "stamp $(cat /stamp)" && ln /stamp /stamp-link
`

// scene is a test's registry with a gzip base image, behind a link that counts the traffic.
type scene struct {
	*testing.T
	registry *harness.Registry
	link     *harness.Link
	address  string
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}

func tempDir(t *testing.T) string {
	dir := must(host.TempDir())(t)
	t.Cleanup(func() { require.NoError(t, host.RemoveAll(dir)) })
	return dir
}

// tool returns the path of a program from conda-forge. A missing program fails the test in CI, and skips it elsewhere.
func tool(t *testing.T, name string) string {
	t.Helper()
	path, err := host.Tool(name)
	if err != nil && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	require.NoError(t, err)
	return path
}

func startRegistry(t *testing.T, dir string, env ...string) *harness.Registry {
	registry := must(harness.StartRegistry(dir, env...))(t)
	t.Cleanup(func() { require.NoError(t, registry.Stop()) })
	return registry
}

func newScene(t *testing.T) *scene {
	t.Parallel()
	s := &scene{T: t, registry: startRegistry(t, t.TempDir()), link: &harness.Link{}}
	s.address = must(s.link.Relay(s.registry.Address))(t)
	t.Cleanup(s.link.Close)
	base := must(baseImage())(t)
	for _, blob := range base.blobs {
		must(s.registry.PutBlob("base", "", blob))(t)
	}
	require.NoError(t, s.registry.PutManifest("base", "latest", base.manifest))
	return s
}

type compressedImage struct {
	manifest ocispec.Manifest
	blobs    [][]byte
}

// baseImage is compressed only once, because compressing it for each of some hundred scenes would take minutes.
var baseImage = sync.OnceValues(func() (image compressedImage, err error) {
	busybox, err := harness.BusyboxLayer()
	if err != nil {
		return image, err
	}
	keep := func(mediaType string, blob []byte) (ocispec.Descriptor, error) {
		image.blobs = append(image.blobs, blob)
		return ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(blob), Size: int64(len(blob))}, nil
	}
	image.manifest, err = harness.PutImage(keep, runtime.GOARCH, ocispec.ImageConfig{Env: []string{"PATH=/bin"}}, busybox, harness.Tar(
		harness.Dir("base", 0o755), harness.File("base/data", 0o644, baseData), harness.File("base/deleted", 0o644, []byte("x")),
		harness.File("base/unread", 0o644, harness.Content(2, 8<<20))))
	return image, err
})

// run is t.Run for parallel subtests that share the registry.
func (s *scene) run(name string, test func(s *scene)) {
	s.Run(name, func(t *testing.T) {
		t.Parallel()
		test(&scene{t, s.registry, s.link, s.address})
	})
}

func (s *scene) ref(name string) string { return s.address + "/" + name }

func (s *scene) dockerfile(rest string) string {
	return "FROM " + s.ref("base") + " AS cached" + steps + rest
}

func (s *scene) cacheFlags(attributes string) []string {
	return harness.CacheFlags(s.ref("cache"), attributes)
}

func (s *scene) importFlags() []string {
	return harness.ImportFlags(s.ref("cache"))
}

// By default, a test daemon's read timeout is shorter than in production. realPatience restores the production timeout.
const shortPatience, realPatience = "LAZYLAYER_TEST_PATIENCE=12s", "LAZYLAYER_TEST_PATIENCE="

// start starts a daemon. Unless options set Program or Dir, the daemon is lazylayerd and has empty state.
func start(t *testing.T, options harness.DaemonOptions) *harness.Daemon {
	t.Helper()
	if options.Program == (harness.Program{}) {
		options.Program = harness.Lazylayerd
	}
	if options.Dir == "" {
		options.Dir = tempDir(t)
	}
	options.Env = slices.Concat([]string{shortPatience}, options.Env, onlyLoopback)
	daemon := must(host.StartDaemon(options))(t)
	t.Cleanup(func() {
		require.NoError(t, daemon.Stop())
		if t.Failed() {
			t.Log(daemon.Log())
		}
	})
	return daemon
}

func (s *scene) ours() *harness.Daemon { return start(s.T, harness.DaemonOptions{}) }

// shortDelay replaces the default delay before a daemon starts its background work.
const shortDelay = time.Second

// impatient shortens the delays before background work, for tests that wait for that work.
func impatient(options harness.DaemonOptions) harness.DaemonOptions {
	options.Env = append(slices.Clone(options.Env), "LAZYLAYER_TEST_DELAY="+shortDelay.String(), "LAZYLAYER_COMPLETE_AFTER="+shortDelay.String())
	return options
}

func (s *scene) impatient() *harness.Daemon { return start(s.T, impatient(harness.DaemonOptions{})) }

func (s *scene) stock() *harness.Daemon {
	return start(s.T, harness.DaemonOptions{Program: harness.Buildkitd})
}

func (s *scene) build(daemon *harness.Daemon, rest string, flags ...string) harness.Build {
	s.Helper()
	return must(daemon.Build(s.dockerfile(rest), flags...))(s.T)
}

// buildAndStop builds and then stops the daemon.
// Use it in tests that count traffic, because an idle daemon downloads its lazy layers.
func (s *scene) buildAndStop(daemon *harness.Daemon, dockerfile string, flags ...string) harness.Build {
	s.Helper()
	build := must(daemon.Build(dockerfile, flags...))(s.T)
	require.NoError(s, daemon.Stop())
	return build
}

// fill runs the first build and exports the cache.
// It returns the line that printStamp prints after a hit on that cache.
func (s *scene) fill(daemon *harness.Daemon, attributes string) (stamp string) {
	s.Helper()
	build := s.buildAndStop(daemon, s.dockerfile(""), s.cacheFlags(attributes)...)
	s.link.TakeTraffic()
	return stampOf(s.T, build)
}

const printStamp = `RUN echo "stamp $(cat /stamp-link)"` + "\n"

func stampOf(t *testing.T, build harness.Build) string {
	t.Helper()
	stamp := regexp.MustCompile(`stamp [0-9a-f-]{36}`).FindString(build.Progress)
	require.NotEmpty(t, stamp, build.Progress)
	return stamp
}

// requireLazyHit checks that a build printed stamp, usually through printStamp, and extracted no layer.
func requireLazyHit(t *testing.T, build harness.Build, stamp string) {
	t.Helper()
	require.True(t, build.Printed(stamp), "the step did not see the cached layer:\n%s", build.Progress)
	require.False(t, build.Extracted(), build.Progress)
}

func (s *scene) cacheLayers() []ocispec.Descriptor {
	return must(s.registry.Manifest("cache", "latest"))(s.T).Layers
}

// bigLayer returns the cache's largest layer, which holds /app.
func (s *scene) bigLayer() ocispec.Descriptor {
	return slices.MaxFunc(s.cacheLayers(), func(a, b ocispec.Descriptor) int { return int(a.Size - b.Size) })
}

// flipByte corrupts a blob in the registry. A second call with the same offset repairs the blob.
func (s *scene) flipByte(blob digest.Digest, offset int64) {
	flipByteOf(s.T, s.registry.BlobPath(blob), offset)
}

func flipByteOf(t *testing.T, path string, offset int64) {
	data := must(os.ReadFile(path))(t)
	data[offset] ^= 1
	require.NoError(t, os.WriteFile(path, data, 0o644))
}

// requireChunked checks that each layer is zstd:chunked.
// It verifies the diff IDs with the zstd program, which knows nothing about the index.
func (s *scene) requireChunked(layers []ocispec.Descriptor, diffIDs ...digest.Digest) {
	s.Helper()
	require.NotEmpty(s, layers)
	for i, layer := range layers {
		require.Equal(s, ocispec.MediaTypeImageLayerZstd, layer.MediaType)
		require.NotEqual(s, layer.Annotations[tocAnnotation] == "", layer.Annotations[podmanAnnotation] == "", "exactly one dialect: %v", layer.Annotations)
		want := digest.Digest(layer.Annotations[diffIDKey])
		if diffIDs != nil {
			want = diffIDs[i]
		}
		require.Equal(s, want, unzstd(s.T, s.registry.BlobPath(layer.Digest)))
	}
}

// diffIDsOf returns the diff IDs from an image's config.
func (s *scene) diffIDsOf(image harness.Manifest) []digest.Digest {
	return decode[ocispec.Image](s.T, must(os.ReadFile(s.registry.BlobPath(image.Config.Digest)))(s.T)).RootFS.DiffIDs
}

func unzstd(t *testing.T, path string) digest.Digest {
	return digest.FromString(must(harness.Output(exec.Command("zstd", "-d", "--stdout", path)))(t))
}

// fuseServer returns the process IDs of the FUSE server and of its parent, the daemon.
func fuseServer(t *testing.T, daemon *harness.Daemon) (child, parent int) {
	t.Helper()
	for pid, line := range daemon.Family() {
		switch {
		case slices.Contains(line, "serve-mounts"):
			child = pid
		case filepath.Base(line[0]) == "lazylayerd":
			parent = pid
		}
	}
	require.NotZero(t, child)
	require.NotZero(t, parent)
	return child, parent
}

func fuseMounts(t *testing.T, daemon *harness.Daemon) []string {
	_, pid := fuseServer(t, daemon)
	return regexp.MustCompile(`.* - fuse\.lazylayer `).FindAllString(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", pid)))(t)), -1)
}

// lazyMounts counts the daemon's FUSE mounts. It ignores the mounts of the probe that runs while a daemon starts.
func lazyMounts(t *testing.T, daemon *harness.Daemon) int {
	return len(slices.DeleteFunc(fuseMounts(t, daemon), func(line string) bool { return strings.Contains(line, "/probe/") }))
}

// lazylayerd runs a lazylayerd command that exits by itself.
func lazylayerd(t *testing.T, arguments ...string) (stdout, stderr string, status int) {
	t.Helper()
	return finish(t, exec.Command(must(host.Path(harness.Lazylayerd))(t), arguments...))
}

func finish(t *testing.T, command *exec.Cmd) (stdout, stderr string, status int) {
	t.Helper()
	var out, errs strings.Builder
	command.Stdout, command.Stderr = &out, &errs
	command.Env = slices.Concat([]string{"HOME=" + t.TempDir(), "PATH=" + os.Getenv("PATH")}, onlyLoopback, command.Env)
	if err := command.Run(); command.ProcessState == nil {
		require.NoError(t, err)
	}
	return out.String(), errs.String(), command.ProcessState.ExitCode()
}

// printed runs a lazylayerd command that must succeed, and returns its output.
func printed(t *testing.T, arguments ...string) string {
	t.Helper()
	stdout, stderr, status := lazylayerd(t, arguments...)
	require.Zero(t, status, stderr)
	return stdout
}

// reported runs a lazylayerd command with --json, and decodes its output.
func reported[Report any](t *testing.T, command string, arguments ...string) Report {
	t.Helper()
	return decode[Report](t, []byte(printed(t, append([]string{command, "--json"}, arguments...)...)))
}

func decode[Document any](t *testing.T, text []byte) (document Document) {
	t.Helper()
	require.NoError(t, json.Unmarshal(text, &document), "%s", text)
	return document
}

// requireRefusal checks that a lazylayerd command fails with wantStatus and a one-line error that contains want.
func requireRefusal(t *testing.T, wantStatus int, want string, arguments ...string) {
	t.Helper()
	stdout, stderr, status := lazylayerd(t, arguments...)
	require.Contains(t, stderr, want, "%q", arguments)
	require.Equal(t, 1, strings.Count(stderr, "\n"), stderr)
	require.Equal(t, wantStatus, status, stderr)
	require.Empty(t, stdout)
}
