package integration

// These tests cover features that a Kubernetes pod may lack or forbid.

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// after returns a Wrapper that runs a script in the daemon's namespaces before the daemon starts.
func after(script string) []string { return []string{"sh", "-ec", script + `; exec "$@"`, "sh"} }

var withoutFUSE = harness.DaemonOptions{Wrapper: after("mount --bind /dev/null /dev/fuse"), Flags: []string{"--debug"}}

// bareDev replaces /dev with a directory that has only the devices that runc needs.
const bareDev = `mkdir "$HOME/dev"; mount -t tmpfs none "$HOME/dev"; mkdir "$HOME/dev/shm" "$HOME/dev/pts"
for node in null zero full random urandom tty; do touch "$HOME/dev/$node"; mount --bind "/dev/$node" "$HOME/dev/$node"; done
mount --rbind "$HOME/dev" /dev`

func TestWithoutFUSELayersAreUnpackedInParallel(t *testing.T) {
	s := newScene(t)
	root := rootOf(t, s.buildAndStop(start(t, withoutFUSE), s.dockerfile(describeRoot), s.cacheFlags(chunked)...))
	s.requireChunked(s.cacheLayers())
	ways := map[string]harness.DaemonOptions{
		"mounting /dev/fuse was refused":            withoutFUSE,
		"open /dev/fuse: no such file or directory": {Wrapper: after(bareDev), Flags: withoutFUSE.Flags},
		"open /dev/fuse: permission denied":         {Wrapper: after("mount -o remount,bind,nodev /dev/fuse"), Flags: withoutFUSE.Flags},
	}
	if os.Geteuid() == 0 {
		ways["was refused"] = harness.DaemonOptions{Wrapper: withoutFUSE.Wrapper, Flags: withoutFUSE.Flags, Rootful: true}
	}
	for cause, options := range ways {
		s.run(cause, func(s *scene) {
			daemon := start(s.T, options)
			build := s.build(daemon, readAll(""), s.importFlags()...)
			require.True(s, build.Printed(root) && build.Extracted(), build.Progress)
			require.Regexp(s, "lazy layers are off: FUSE is not available: .*"+cause, build.Progress)
			require.Equal(s, 4, strings.Count(daemon.Log(), "was unpacked beside the others"))
			require.DirExists(s, filepath.Join(daemon.StateDir, "runc-overlayfs"))
		})
	}

	s.run("a layer does not wait for its blob's end", func(s *scene) {
		daemon, big := start(s.T, withoutFUSE), s.bigLayer().Digest
		var begun atomic.Bool
		front := s.faultyFront(func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
			if !strings.HasSuffix(r.URL.Path, big.String()) || begun.Load() {
				registry.ServeHTTP(w, r)
				return
			}
			tamper(func(w http.ResponseWriter, _ *http.Request, status int, body []byte) {
				sendHalf(w, status, body) // the daemon then resumes the download
				begun.Store(isBeingUnpacked(s, daemon, "app/big"))
			})(w, r, registry)
		})
		require.True(s, s.build(daemon, readAll(""), harness.ImportFlags(front+"/cache")...).Printed(root))
		require.True(s, begun.Load())
	})

	s.run("the top does not wait for the bottom", func(s *scene) {
		daemon, base := start(s.T, withoutFUSE), s.diffIDsOf(must(s.registry.Manifest("base", "latest"))(s.T))
		var overtaken atomic.Bool
		front := s.front(func(r *http.Request) {
			for _, layer := range s.cacheLayers() {
				if layer.Annotations[diffIDKey] == base[0].String() && strings.HasSuffix(r.URL.Path, layer.Digest.String()) {
					overtaken.Store(isBeingUnpacked(s, daemon, "app/numbers"))
				}
			}
		})
		require.True(s, s.build(daemon, readAll(""), harness.ImportFlags(front+"/cache")...).Printed(root))
		require.True(s, overtaken.Load())
	})
}

func isBeingUnpacked(s *scene, daemon *harness.Daemon, file string) bool {
	return assert.Eventually(s, func() bool {
		unpacked, _ := filepath.Glob(filepath.Join(daemon.StateDir, "lazylayer-unpack/*", file))
		return len(unpacked) == 1
	}, time.Minute, 20*time.Millisecond)
}

func TestWithoutFUSEOddLayersAreAsInStock(t *testing.T) {
	s := newScene(t)
	require.NoError(t, s.registry.PushImage("odd", ocispec.ImageConfig{},
		harness.Tar(harness.Dir("usr", 0o755), harness.Dir("usr/lib", 0o750), harness.Symlink("lib", "usr/lib"), textFile("usr/lib/old")),
		harness.Tar(textFile("lib/through-a-link"), textFile("implied/file")),
		harness.Tar(textFile("usr/lib/.wh.old"), textFile("usr/lib/new"))))
	daemon, dockerfile := start(t, withoutFUSE), "FROM "+s.ref("odd")
	want, _ := filesOf(t, s.stock(), dockerfile)
	got, _ := filesOf(t, daemon, dockerfile)
	require.Equal(t, want, got)
	require.Contains(t, got, "usr/lib/through-a-link")
	require.Equal(t, 1, strings.Count(daemon.Log(), "is extracted in its turn"))

	// The daemon must refuse a tar that does not match the image's diff ID.
	lying := must(s.registry.Manifest("odd", "latest"))(t)
	lying.Layers[0] = must(s.registry.PutBlob("odd", ocispec.MediaTypeImageLayerGzip, harness.Gzip(harness.Tar(textFile("evil")))))(t)
	require.NoError(t, s.registry.PutManifest("odd", "lying", lying.Manifest))
	build, err := start(t, withoutFUSE).Build(dockerfile+":lying", "--output", "type=local,dest="+t.TempDir())
	requireFailure(t, build, err, "failed to verify layer")
}

func TestRestrictedPodsBuildAsStockDoes(t *testing.T) {
	s := newScene(t)
	// Test set-user-ID with su, for which busybox keeps its privileges. root gets an empty password.
	const privileges = `RUN mkdir /set && cp /bin/busybox /set/su && chmod 4755 /set/su && echo 'user:x:1000:1000::/:/bin/sh' >> /etc/passwd && sed -i 's/^root:x/root:/' /etc/passwd
`
	const tryThem = "USER user\nRUN echo \"became $(/set/su root -c 'id -u' 2>&1 < /dev/null), with $(head -c 3 /dev/zero | wc -c)\"\n"
	dockerfile := s.smallDockerfile(privileges)
	s.buildAndStop(s.ours(), dockerfile, s.cacheFlags(chunked)...)
	restricted := after(`mkdir "$HOME/state"; mount --bind "$HOME/state" "$HOME/state"; mount -o remount,bind,nosuid,nodev "$HOME/state"`)
	for name, options := range map[string]harness.DaemonOptions{
		"no process sandbox": {Flags: []string{"--oci-worker-no-process-sandbox"}},
		"nosuid and nodev":   {Wrapper: restricted},
		"both and no FUSE":   {Flags: []string{"--oci-worker-no-process-sandbox"}, Wrapper: append(restricted, withoutFUSE.Wrapper...)},
	} {
		s.run(name, func(s *scene) {
			stock := options
			stock.Program = harness.Buildkitd
			want, stocks := filesOf(s.T, start(s.T, stock), dockerfile+tryThem, s.importFlags()...)
			got, ours := filesOf(s.T, start(s.T, options), dockerfile+tryThem, s.importFlags()...)
			require.Equal(s, want, got)
			require.True(s, stocks.Printed("became 0, with 3"), stocks.Progress)
			require.True(s, ours.Printed("became 0, with 3"), ours.Progress)
			require.Equal(s, strings.HasSuffix(name, "FUSE"), ours.Extracted())
		})
	}
}
