package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const (
	usersFlags = "compression=zstd,compression-level=1"
	// manualsFlags are the export attributes that docs/snapshotter.md asks for with the standalone snapshotter.
	manualsFlags = usersFlags + ",force-compression=true"
)

// withEachStock runs a test for each release of BuildKit that the snapshotter is tested with.
func withEachStock(t *testing.T, test func(*scene, harness.DaemonOptions)) {
	t.Parallel()
	for version, program := range map[string]harness.Program{"v0.35.1": harness.Buildkitd, "v0.27.0": harness.OldBuildkitd} {
		t.Run(version, func(t *testing.T) { test(newScene(t), harness.DaemonOptions{Program: program, Snapshotter: true}) })
	}
}

// fillAndConvert exports a cache with stock BuildKit and then converts it, as a user of the snapshotter would.
func (s *scene) fillAndConvert(program harness.Program) (stamp string) {
	stamp = s.fill(start(s.T, harness.DaemonOptions{Program: program}), usersFlags)
	convert(s.T, s.ref("cache"), s.ref("cache"))
	s.link.TakeTraffic()
	return stamp
}

func TestSnapshotterStartsWithTheManualsLine(t *testing.T) {
	manual := string(must(os.ReadFile("../docs/snapshotter.md"))(t))
	line := regexp.MustCompile(`BUILDKITD="lazylayerd snapshotter [^"]+"`).FindString(manual)
	require.NotEmpty(t, line)
	withEachStock(t, func(s *scene, options harness.DaemonOptions) {
		stamp := s.fillAndConvert(options.Program)
		requireLazyHit(s.T, s.daemonless(options.Program, line, printStamp, s.cacheFlags(manualsFlags)...), stamp)
		require.Less(s, s.link.TakeTraffic().BytesDown, int64(2<<20))
	})
}

func TestStocksReExportStaysLazy(t *testing.T) {
	withEachStock(t, func(s *scene, options harness.DaemonOptions) {
		stamp := s.fillAndConvert(options.Program)
		converted := s.cacheLayers()
		const newLayer = "RUN head -c 3000000 /dev/urandom > /new\n"
		round := func(n int) (ways string, fetched int64) {
			daemon := start(s.T, options)
			build := s.build(daemon, newLayer+changedStep(n), s.cacheFlags(manualsFlags)...)
			requireLazyHit(s.T, build, stamp)
			ways = waysOf(reported[status](s.T, "status", "--root", daemon.SnapshotterDir))
			require.NoError(s, daemon.Stop())
			for i, layer := range converted {
				require.Contains(s, digestsOf(s.cacheLayers()), layer.Digest, "layer %d was replaced", i)
			}
			return ways, s.link.TakeTraffic().BytesDown
		}
		ways, fetched := round(0)
		require.Equal(s, "lazy lazy lazy lazy", ways)
		require.Less(s, fetched, int64(2<<20))
		for n := range 2 {
			ways, fetched = round(1 + n)
			require.Equal(s, "lazy lazy lazy lazy streamed", ways, "the layer that stock made has no index")
			require.Less(s, fetched, int64(5<<20))
		}

		convert(s.T, s.ref("cache"), s.ref("cache"))
		require.Less(s, s.link.TakeTraffic().BytesDown, int64(4<<20), "converting again reads only the new layers")
		ways, fetched = round(3)
		require.Equal(s, "lazy lazy lazy lazy lazy", ways)
		require.Less(s, fetched, int64(2<<20))
	})
}

func digestsOf(layers []ocispec.Descriptor) (all []digest.Digest) {
	for _, layer := range layers {
		all = append(all, layer.Digest)
	}
	return all
}

func TestSnapshotterStreamsAPlainCache(t *testing.T) {
	withEachStock(t, func(s *scene, options harness.DaemonOptions) {
		stamp := s.fill(start(s.T, options), usersFlags)
		layers, daemon := s.cacheLayers(), start(s.T, options)
		requireLazyHit(s.T, s.build(daemon, printStampAfterWrites, s.cacheFlags(usersFlags)...), stamp)
		require.Less(s, s.link.TakeTraffic().BytesDown, sizeOf(layers)+100_000)
		require.Contains(s, daemon.Log(), "is streamed: it has no zstd:chunked index")
		requireNoFileNamed(s.T, daemon.SnapshotterDir, "busybox", "unread", "big")
		require.True(s, s.build(s.stock(), printStampAfterWrites+"RUN ls /base || echo gone", s.importFlags()...).Printed("gone"))
	})
}

func TestOutputsBehindTheSnapshotterAreRightOrFail(t *testing.T) {
	withEachStock(t, func(s *scene, options harness.DaemonOptions) {
		s.fillAndConvert(options.Program)
		output := func(daemon *harness.Daemon, attributes string) (dir string, err error) {
			dir = s.TempDir()
			_, err = daemon.Build(s.dockerfile(printStamp), append(s.importFlags(), "--output", "type=oci,tar=false,dest="+dir+attributes)...)
			return dir, err
		}
		hitLayers := func(dir string) []digest.Digest {
			printed(s.T, "verify", "oci:"+dir)
			all := diffIDsIn(s.T, dir)
			return all[:len(all)-1]
		}
		want, daemon := hitLayers(must(output(s.stock(), ""))(s.T)), start(s.T, options)
		dir, err := output(daemon, ",compression=gzip,force-compression=true")
		if options.Program == harness.OldBuildkitd {
			require.ErrorContains(s, err, "unexpected nil descriptor handler")
		} else {
			require.NoError(s, err)
			require.Equal(s, want, hitLayers(dir))
		}
		require.Equal(s, want, hitLayers(must(output(daemon, ""))(s.T)))
	})
}

func TestSnapshotterIsRestartedAndPruned(t *testing.T) {
	withEachStock(t, func(s *scene, options harness.DaemonOptions) {
		stamp := s.fillAndConvert(options.Program)
		options.Dir = tempDir(s.T)
		var daemon *harness.Daemon
		for round := range 2 {
			if daemon != nil {
				_, snapshotter := fuseServer(s.T, daemon)
				require.NoError(s, syscall.Kill(snapshotter, syscall.SIGTERM))
				require.NoError(s, daemon.Stop())
			}
			daemon = start(s.T, options)
			build := s.build(daemon, fmt.Sprintf("RUN echo %d && wc -c < /app/numbers\n", round)+printStamp, s.importFlags()...)
			requireLazyHit(s.T, build, stamp)
			require.True(s, build.Printed("588895"), build.Progress)
		}
		pruneAll(s.T, daemon)
	})
}

func TestSnapshotterSurvivesATagThatMovesOn(t *testing.T) {
	s := newScene(t)
	stamp := s.fillAndConvert(harness.Buildkitd)
	other := must(s.registry.Manifest("base", "latest"))(t).Manifest
	other.Layers, other.Config = nil, must(s.registry.PutBlob("cache", ocispec.MediaTypeImageConfig, []byte(`{"rootfs":{"type":"layers"}}`)))(t)
	config := must(s.registry.Manifest("cache", "latest"))(t).Config.Digest
	var once sync.Once
	front := s.front(func(r *http.Request) {
		if strings.HasSuffix(r.URL.Path, config.String()) { // by now, BuildKit has read the manifest
			once.Do(func() { require.NoError(t, s.registry.PutManifest("cache", "latest", other)) })
		}
	})
	daemon := start(t, harness.DaemonOptions{Program: harness.Buildkitd, Snapshotter: true})
	requireLazyHit(t, s.build(daemon, printStamp, harness.ImportFlags(front+"/cache")...), stamp)
	require.Empty(t, s.cacheLayers())
}

func TestSnapshotterNeverCommitsAStepWhoseReadFailed(t *testing.T) {
	withEachStock(t, func(s *scene, options harness.DaemonOptions) {
		s.fillAndConvert(options.Program)
		layer, daemon := s.bigLayer().Digest, start(s.T, options)
		s.flipByte(layer, 12_000_000)
		const rest = "RUN cat /app/big > /copy; true\nRUN wc -c < /copy"
		build, err := daemon.Build(s.dockerfile(rest), s.importFlags()...)
		requireFailure(s.T, build, err, "reading a lazy layer failed", layer.String())
		s.flipByte(layer, 12_000_000)
		must(harness.Output(daemon.Buildctl("prune")))(s.T)
		require.True(s, s.build(daemon, rest, s.importFlags()...).Printed("24000000"))
	})
}

func TestSnapshotterNeverCommitsAStepThatOutlivedIt(t *testing.T) {
	s := newScene(t)
	s.fillAndConvert(harness.Buildkitd)
	// The snapshotter is restarted once, as a service manager would do, and the daemon runs on.
	const supervise = `for run in 1 2; do "$0" snapshotter --address "$HOME/proxy" --root "$HOME/snapshotter"; done &
until [ -S "$HOME/proxy" ]; do sleep 0.1; done; exec "$@" --oci-worker-snapshotter=stargz --oci-worker-proxy-snapshotter-path="$HOME/proxy"`
	daemon := start(t, harness.DaemonOptions{Program: harness.Buildkitd, Wrapper: []string{"sh", "-c", supervise, must(host.Path(harness.Lazylayerd))(t)}})
	signalSnapshotter := func(signal syscall.Signal) {
		for pid, line := range daemon.Family() {
			if len(line) > 1 && line[1] == "snapshotter" {
				_ = syscall.Kill(pid, signal)
			}
		}
	}
	defer signalSnapshotter(syscall.SIGTERM)
	kill := midStep(t, sync.OnceFunc(func() {
		signalSnapshotter(syscall.SIGKILL)
		_ = daemon.AwaitLog("running snapshotter on", 2, time.Minute) // the next build would fail without it
		time.Sleep(2 * time.Second)                                   // BuildKit pauses for up to 1.2 s before it connects again
	}))
	// cat puts the programs into the kernel's cache.
	step := "RUN exec 3> /copy; cat /bin/busybox > /dev/null; " + kill + "; read x < /app/numbers; echo first $x >&3\n"
	build, err := daemon.Build(s.dockerfile(step+"RUN cat /copy"), s.importFlags()...)
	requireFailure(t, build, err, "reading a lazy layer failed", "the snapshotter was killed")
	must(harness.Output(daemon.Buildctl("prune")))(t)
	require.True(t, s.build(daemon, step+"RUN cat /copy", s.importFlags()...).Printed("first 1"))
}

func TestLyingImagePoisonsNothingBehindTheSocket(t *testing.T) {
	withEachStock(t, func(s *scene, options harness.DaemonOptions) {
		for _, dialect := range []string{"podman", "stargz"} {
			require.NoError(s, s.registry.PutManifest("other", dialect, s.lyingImage("--annotations="+dialect)))
			daemon := start(s.T, options)
			must(daemon.Build("FROM scratch\nCOPY --from=" + s.ref("other:"+dialect) + " /etc/group /"))(s.T)
			// The base image must yield its own files or an error, and never the lying image's files.
			build, err := daemon.Build("FROM " + s.ref("base") + "\nRUN cat /etc/group")
			if err != nil {
				requireFailure(s.T, build, err, "not the layer that its cache or image said")
				pruneAll(s.T, daemon)
				build = must(daemon.Build("FROM " + s.ref("base") + "\nRUN cat /etc/group"))(s.T)
			}
			require.True(s, build.Printed("root:x:0:"), build.Progress)
		}
	})
}

// dockerConfig writes a Docker configuration that gets the registry's credentials from a credential helper.
// It returns the environment that selects the configuration.
func dockerConfig(t *testing.T, registry, secret string) []string {
	dir := tempDir(t)
	helper := fmt.Sprintf("#!/bin/sh\ncat > /dev/null\necho '{\"Username\":\"ci\",\"Secret\":%q}'\n", secret)
	require.NoError(t, os.WriteFile(dir+"/docker-credential-test", []byte(helper), 0o755))
	require.NoError(t, os.WriteFile(dir+"/config.json", fmt.Appendf(nil, `{"credHelpers":{%q:"test"}}`, registry), 0o644))
	return []string{"DOCKER_CONFIG=" + dir, "PATH=" + dir + ":" + os.Getenv("PATH") + ":/usr/sbin"}
}

func TestSnapshotterTakesCredentialsFromAHelper(t *testing.T) {
	s := newScene(t)
	private := startPrivateRegistry(t)
	login := dockerConfig(t, private, password)
	build := func(options harness.DaemonOptions, rest string, flags ...string) (harness.Build, string) {
		daemon := start(t, options)
		daemon.Env = append(daemon.Env, login...)
		build := s.build(daemon, rest, flags...)
		require.NotContains(t, daemon.Log(), password)
		return build, daemon.Log()
	}
	first, _ := build(harness.DaemonOptions{}, "", harness.ExportFlags(private+"/cache", chunked)...)
	options := harness.DaemonOptions{Program: harness.Buildkitd, Snapshotter: true, Env: login}
	hit, _ := build(options, printStamp, harness.ImportFlags(private+"/cache")...)
	requireLazyHit(t, hit, stampOf(t, first))

	options.Env = nil
	hit, log := build(options, printStamp, harness.ImportFlags(private+"/cache")...)
	require.True(t, hit.Printed(stampOf(t, first)) && hit.Extracted(), hit.Progress)
	require.Regexp(t, "is left to be extracted: .*docker login", log)
}

func TestSnapshottersSocketAndCommand(t *testing.T) {
	t.Parallel()
	dir := tempDir(t)
	program := must(host.Path(harness.Lazylayerd))(t)
	run := func(script string, wrapper ...string) (stdout, stderr string, status int) {
		return finish(t, host.Command(append(wrapper, program, "snapshotter", "--address", dir+"/sock", "--root", dir+"/state", "--", "sh", "-c", script, dir, program)...))
	}
	stdout, _, status := run(`stat -c %a "$0/sock" "$0/state" "$0/state/lazylayer-status.sock"; umask; exit 7`, "sh", "-c", `umask 0 && exec "$@"`, "sh", "rootlesskit")
	require.Equal(t, "600\n700\n600\n0000\n", stdout)
	require.Equal(t, 7, status)
	require.NoFileExists(t, dir+"/sock")

	_, stderr, status := run(`"$1" snapshotter --address "$0/sock" --root "$0/second"`, "rootlesskit")
	require.Contains(t, stderr, "another process is listening there")
	require.Equal(t, 1, status)
	_, stderr, status = run("true")
	require.Contains(t, stderr, "try `rootlesskit lazylayerd snapshotter`")
	require.Equal(t, 1, status)
	requireRefusal(t, 2, "needs --address SOCK and --root DIR", "snapshotter", "--root", dir)
}

func TestSnapshotterLearnsWhereElseALayerIs(t *testing.T) {
	withEachStock(t, func(s *scene, options harness.DaemonOptions) {
		stamp := s.fillAndConvert(options.Program)
		options.Dir = tempDir(s.T)
		first := httptest.NewServer(httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: s.registry.Address}))
		defer first.Close()
		daemon := start(s.T, options)
		requireLazyHit(s.T, s.build(daemon, printStamp, harness.ImportFlags(first.Listener.Addr().String()+"/cache")...), stamp)
		require.NoError(s, daemon.Stop())
		first.Close()
		require.True(s, s.build(start(s.T, options), readBig, s.importFlags()...).Printed("24000000"))
	})
}
