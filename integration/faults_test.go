package integration

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// carelessRead ignores read errors, so that only the daemon can fail the step.
const carelessRead = "cat /app/big > /dev/null; wc -c < /app/big; true"

func requireFailure(t *testing.T, build harness.Build, err error, wants ...string) {
	t.Helper()
	require.Error(t, err, build.Progress)
	_, lastWords, found := strings.Cut("\n"+build.Progress, "\nerror: ")
	require.True(t, found, build.Progress)
	for _, want := range wants {
		require.Contains(t, lastWords, want)
	}
}

func TestCorruptChunkFailsTheBuildAndIsNotCached(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	layer := s.bigLayer().Digest
	s.flipByte(layer, 12_000_000)
	daemon := s.ours()
	for _, dockerfile := range []string{
		s.dockerfile("RUN " + carelessRead),
		s.dockerfile("FROM " + s.ref("base") + "\nRUN --mount=type=cache,from=cached,source=/app,target=/app " + carelessRead),
		s.dockerfile("FROM scratch\nCOPY --from=cached /app/big /"),
	} {
		build, err := daemon.Build(dockerfile, s.importFlags()...)
		requireFailure(t, build, err, "layer "+layer.String(), `"app/big"`, "does not match its digest")
		require.NotContains(t, build.Progress, retryText, "another try would fail too")
	}
	s.flipByte(layer, 12_000_000)
	require.True(t, s.build(daemon, "RUN "+carelessRead, s.importFlags()...).Printed("24000000"), "the failed step must run again")
}

func TestUnusableBlobIsACacheMissWithAWarning(t *testing.T) {
	t.Parallel()
	for cause, damage := range map[string]func(*scene){
		"404 Not Found":    func(s *scene) { require.NoError(s, os.Remove(s.registry.BlobPath(s.bigLayer().Digest))) },
		"index is corrupt": func(s *scene) { s.flipByte(s.bigLayer().Digest, s.bigLayer().Size-500) },
	} {
		t.Run(cause, func(t *testing.T) {
			s := newScene(t)
			lost := s.fill(s.ours(), chunked)
			layer := s.bigLayer().Digest
			damage(s)
			build := s.build(s.ours(), printStamp, s.cacheFlags(chunked)...)
			require.Regexp(t, "layer "+layer.String()+": .*"+cause, build.Progress)
			rebuilt := stampOf(t, build)
			require.NotEqual(t, lost, rebuilt)
			requireLazyHit(t, s.build(s.ours(), "RUN true\n"+printStamp, s.importFlags()...), rebuilt)
		})
	}
}

// midStep returns a shell command that calls action in the test process, and waits until action returns.
func midStep(t *testing.T, action func()) string {
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { action() }))
	t.Cleanup(server.Close)
	return "wget -q -O /dev/null " + server.URL
}

func TestBlobDeletedUnderARunningStep(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	layer, daemon := s.bigLayer().Digest, s.ours()
	remove := midStep(t, func() { _ = os.Remove(s.registry.BlobPath(layer)) })
	build, err := daemon.Build(s.dockerfile("RUN "+remove+"; "+carelessRead), s.importFlags()...)
	requireFailure(t, build, err, "layer "+layer.String(), "404 Not Found")
	require.True(t, s.build(daemon, "RUN "+carelessRead, s.importFlags()...).Printed("24000000"), "the next build must rebuild the layer")
}

func TestRegistryGoneUnderARunningStep(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	layer := s.bigLayer().Digest
	stop := midStep(t, func() {
		s.link.Close()
		_ = s.registry.Stop()
	})
	build, err := s.ours().Build(s.dockerfile("RUN "+stop+"; "+carelessRead+"; sleep 600"), s.importFlags()...)
	requireFailure(t, build, err, "layer "+layer.String(), s.address, "connection refused")
}

func TestFUSEServerIsStartedAgain(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	daemon := s.ours()
	child, _ := fuseServer(t, daemon)
	kill := midStep(t, func() { _ = syscall.Kill(child, syscall.SIGKILL) })
	build, err := daemon.Build(s.dockerfile("RUN "+kill+"; "+carelessRead), s.importFlags()...)
	requireFailure(t, build, err, "FUSE server ended")
	requireLazyHit(t, s.build(daemon, printStamp, s.importFlags()...), stamp)
}

func TestRestartOnTheSameState(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	options := harness.DaemonOptions{Dir: tempDir(t)}
	for round, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM, syscall.SIGTERM} {
		daemon := start(t, options)
		requireLazyHit(t, s.build(daemon, fmt.Sprintf("RUN echo %d\n", round)+printStamp, s.importFlags()...), stamp)
		child, parent := fuseServer(t, daemon)
		require.NoError(t, syscall.Kill(parent, signal))
		require.NoError(t, daemon.Stop())
		require.Eventually(t, func() bool {
			line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", child))
			return len(line) == 0
		}, 10*time.Second, 10*time.Millisecond, "the FUSE server outlived the daemon")
	}
	requireLazyHit(t, s.build(start(t, options), printStamp), stamp)
}

func TestMachineGoesDownDuringTheFirstBuild(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	options := harness.DaemonOptions{Dir: tempDir(t)}
	daemon := start(t, options)
	require.Contains(t, journalOf(daemon), "databases")
	_, parent := fuseServer(t, daemon)
	require.NoError(t, syscall.Kill(parent, syscall.SIGKILL))
	require.NoError(t, daemon.Stop())

	daemon = start(t, options)
	require.Contains(t, journalOf(daemon), "databases", "nothing has been synced yet")
	requireLazyHit(t, s.build(daemon, printStamp, s.importFlags()...), stamp)
	require.NotContains(t, journalOf(daemon), "databases", "a build that has returned is on disk")
	require.NoError(t, daemon.Stop())

	// Recreate the state that a machine crash just before the sync would have left: BuildKit's cache keys and history,
	// corrupt databases, and the journal, or an earlier release's marker, from another boot.
	databases := must(filepath.Glob(filepath.Join(daemon.StateDir, "lazylayer-v1/runc-stargz/*.db")))(t)
	require.Len(t, databases, 2)
	for name, text := range map[string]string{journalName: "boot " + otherBoot + "\ndatabases\n", "unsynced": otherBoot + "\n"} {
		for _, database := range databases {
			require.NoError(t, os.WriteFile(database, harness.Content(3, 64<<10), 0o600))
		}
		marker := filepath.Join(daemon.StateDir, "lazylayer-v1", name)
		require.NoError(t, os.WriteFile(marker, []byte(text), 0o644))
		daemon = start(t, options)
		require.Contains(t, daemon.Log(), "the machine went down")
		require.NoError(t, daemon.Stop())
		require.NoFileExists(t, marker, "an orderly exit syncs")
		requireLazyHit(t, s.buildAndStop(start(t, options), s.dockerfile(printStamp), s.importFlags()...), stamp)
	}
}

func pruneAll(t *testing.T, daemon *harness.Daemon) {
	t.Helper()
	snapshots := filepath.Join(daemon.StateDir, "lazylayer-v1/runc-stargz/snapshots/snapshots/*")
	if daemon.SnapshotterDir != "" {
		snapshots = filepath.Join(daemon.SnapshotterDir, "snapshotter-v1/snapshots/*")
	}
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		_, err := harness.Output(daemon.Buildctl("prune", "--all"))
		require.NoError(t, err)
		left, _ := filepath.Glob(snapshots)
		require.Empty(t, left)
	}, 30*time.Second, 200*time.Millisecond)
	require.Zero(t, lazyMounts(t, daemon))
}

// lyingImage returns an image that claims the base image's diff IDs but contains different files.
func (s *scene) lyingImage(convertFlags ...string) ocispec.Manifest {
	t := s.T
	require.NoError(t, s.registry.PushImage("other", ocispec.ImageConfig{}, harness.Tar(harness.File("etc/group", 0o644, []byte("poison"))), harness.Tar()))
	convert(t, append(convertFlags, s.ref("other"), s.ref("other:lazy"))...)
	lying := must(s.registry.Manifest("other", "lazy"))(t).Manifest
	honest := must(s.registry.Manifest("base", "latest"))(t)
	config := must(os.ReadFile(s.registry.BlobPath(honest.Config.Digest)))(t)
	lying.Config = must(s.registry.PutBlob("other", ocispec.MediaTypeImageConfig, config))(t)
	return lying
}

func TestImageThatLiesAboutItsDiffIDPoisonsNothing(t *testing.T) {
	t.Parallel()
	for _, dialect := range []string{"podman", "stargz"} {
		t.Run(dialect, func(t *testing.T) { requireNoPoisoning(newScene(t), dialect) })
	}
}

func requireNoPoisoning(s *scene, dialect string) {
	t, lying := s.T, s.lyingImage("--annotations="+dialect)
	indexed, bare := lying.Layers[0], lying.Layers[0]
	bare.Annotations = nil
	daemon := s.ours()
	for tag, layers := range map[string][]ocispec.Descriptor{"indexed": lying.Layers, "described-twice": {bare, indexed}} {
		lying.Layers = layers
		require.NoError(t, s.registry.PutManifest("other", tag, lying))
		// The lying image may yield its own content or an error, but must not affect the base image's content.
		_, err := daemon.Build("FROM scratch\nCOPY --from=" + s.ref("other:"+tag) + " /etc/group /")
		require.Equal(t, tag == "indexed", err == nil, "%v", err)
	}
	require.True(t, must(daemon.Build("FROM "+s.ref("base")+"\nRUN cat /etc/group"))(t).Printed("root:x:0:"))
}

func TestALayerThatCannotBeLazyCostsOnlyItself(t *testing.T) {
	s := newScene(t)
	odd := harness.Tar(harness.File("real/file", 0o644, nil), harness.File(".wh.real", 0o644, nil), harness.File("real/file", 0o644, []byte("odd\n")))
	require.NoError(t, s.registry.PushImage("odd", ocispec.ImageConfig{}, must(harness.BusyboxLayer())(t), odd))
	from := "FROM " + s.ref("odd") + "\nRUN touch /cached\n"
	must(s.ours().Build(from, s.cacheFlags(chunked)...))(t)
	daemon := start(t, patient)
	build := must(daemon.Build(from+"RUN cat /real/file /cached", s.cacheFlags(chunked)...))(t)
	require.True(t, build.Printed("odd") && build.Extracted(), build.Progress)
	require.Contains(t, build.Progress, `".wh.real": it removes something`)
	require.Equal(t, 2, lazyMounts(t, daemon), "the layers below and above it")
	requireLazyHit(t, must(restarted(t, daemon, patient).Build(from+"RUN cat /real/file"))(t), "odd")
}

func TestALayerOfNoBytesCostsNoLaziness(t *testing.T) {
	s := newScene(t)
	put := func(mediaType string, blob []byte) (ocispec.Descriptor, error) {
		if bytes.Equal(blob, harness.Gzip(nil)) {
			mediaType, blob = ocispec.MediaTypeImageLayer, nil
		}
		return s.registry.PutBlob("empty", mediaType, blob)
	}
	require.NoError(t, s.registry.PutManifest("empty", "latest", must(harness.PutImage(put, runtime.GOARCH, ocispec.ImageConfig{}, nil, must(harness.BusyboxLayer())(t)))(t)))
	daemon := start(t, patient)
	require.True(t, must(daemon.Build("FROM "+s.ref("empty")+"\nRUN echo built"))(t).Printed("built"))
	require.Equal(t, 1, lazyMounts(t, daemon))
}
