package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// laterStamp prints a different line each time it runs, and saves the random value in the image.
const laterStamp = `RUN cat /proc/sys/kernel/random/uuid > /later && echo "later $(cat /later)"` + "\n"

func laterStampOf(build harness.Build) string {
	return regexp.MustCompile(`later [0-9a-f-]{36}`).FindString(build.Progress)
}

// restarted stops a daemon, and starts a new daemon on the same state directory.
func restarted(t *testing.T, daemon *harness.Daemon, options harness.DaemonOptions) *harness.Daemon {
	require.NoError(t, daemon.Stop())
	options.Dir = filepath.Dir(daemon.StateDir)
	return start(t, options)
}

// patient configures a daemon that never starts its background work, like a daemon that is always busy.
var patient = harness.DaemonOptions{Env: []string{"LAZYLAYER_TEST_DELAY=1h"}}

func TestEveryBackendsLayersAreHitsForLaterBuilds(t *testing.T) {
	onEveryBackend(t, func(s *scene, b backend, cache testCache) {
		stamp := stampOf(s.T, s.buildAndStop(s.ours(), s.dockerfile(""), cache.flags(chunked)...))
		// The bucket's credentials survive a restart only if they are in the daemon's own environment.
		options := patient
		options.Env = append(options.Env, "AWS_ACCESS_KEY_ID="+harness.S3KeyID, "AWS_SECRET_ACCESS_KEY="+harness.S3Secret)
		if !b.needsSecret {
			cache.from = regexp.MustCompile(`,(access_key_id|secret_access_key)=[^,]*`).ReplaceAllString(cache.from, "")
		}

		daemon := start(s.T, options)
		later := laterStampOf(s.build(daemon, laterStamp, cache.importFlags()...))
		require.NotEmpty(s, later)
		for round, flags := range [][]string{cache.importFlags(), nil, nil, cache.importFlags()} {
			if round == 2 {
				// The daemon never saves a secret, so such a cache must be imported again.
				if daemon = restarted(s.T, daemon, options); b.needsSecret {
					flags = cache.importFlags()
				}
			}
			step := fmt.Sprintf(`RUN echo "later $(cat /later)" && echo "stamp $(cat /stamp)" && tail -c +%d /app/big | head -c 9 | wc -c`, 1+round*5_000_000)
			build := s.build(daemon, laterStamp+step, flags...)
			require.True(s, build.Printed(later) && build.Printed(stamp) && build.Printed("9"), "round %d:\n%s", round, build.Progress)
		}
	})
}

func TestALaterBuildShipsAndExportsTheSameLayers(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.smallDockerfile(""), append(s.cacheFlags(chunked), pushTo(s.ref("first"))...)...)
	daemon, dockerfile := start(t, patient), s.smallDockerfile(laterStamp)
	later := laterStampOf(must(daemon.Build(dockerfile, append(s.importFlags(), pushTo(s.ref("tested"))...)...))(t))
	require.Equal(t, s.layersOf("first"), s.layersOf("tested")[:4])

	daemon = restarted(t, daemon, patient)
	elsewhere := startRegistry(t, t.TempDir())
	must(daemon.Build(dockerfile, append(harness.ExportFlags(s.ref("again"), chunked), pushTo(elsewhere.Address+"/pushed")...)...))(t)
	require.Equal(t, s.layersOf("tested"), must(elsewhere.Manifest("pushed", "latest"))(t).Layers)
	requireLazyHit(t, must(s.ours().Build(dockerfile+`RUN echo "later $(cat /later)"`, harness.ImportFlags(s.ref("again"))...))(t), later)

	daemon = restarted(t, daemon, patient)
	must(daemon.Build(dockerfile+changedStep(0), append(pushTo(s.ref("inline"), "compression=zstd:chunked"), "--export-cache", "type=inline")...))(t)
	requireLazyHit(t, must(s.ours().Build(dockerfile+`RUN echo "later $(cat /later)"`, harness.ImportFlags(s.ref("inline"))...))(t), later)

	must(daemon.Build(dockerfile, pushTo(s.ref("converted"), "compression=uncompressed", "force-compression=true")...))(t)
	require.Equal(t, strings.TrimPrefix(later, "later ")+"\n", s.runImage("converted", "cat", "/later"))
}

func TestALaterBuildThatCannotReachTheSourceMisses(t *testing.T) {
	s := newScene(t)
	stamp, gate := s.fill(s.ours(), chunked), newTokenGate(t, tokenRefusals["401 that says why"])
	front := s.faultyFront(gate.before(noFault))
	daemon := s.loggedIn(front, patient)
	requireLazyHit(t, s.build(daemon, printStamp, harness.ImportFlags(front+"/cache")...), stamp)

	gate.expire()
	requireLazyHit(t, s.build(daemon, readBig+printStamp), stamp)

	gate.expire()
	daemon.Env = []string{"HOME=" + t.TempDir()} // a client that has not logged in
	build := s.build(daemon, "RUN wc -c < /base/unread\n"+printStamp)
	require.NotEqual(t, stamp, stampOf(t, build))
	require.Contains(t, daemon.Log(), "the cache cannot be used for this step")
}

func TestALaterBuildMissesIfABlobHasGone(t *testing.T) {
	s := newScene(t)
	stamp, daemon := s.fill(s.ours(), chunked), start(t, patient)
	s.build(daemon, printStamp, s.importFlags()...)
	s.collectCache()
	build := s.build(daemon, printStamp+readBig+printStamp, harness.ExportFlags(s.ref("again"), chunked)...)
	require.True(t, build.Printed("24000000"), build.Progress)
	require.NotEqual(t, stamp, stampOf(t, build))
}

func TestACacheMountOnALazyLayerKeepsItsFiles(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	appending := func(word string) string {
		return "RUN --mount=type=cache,target=/c,from=cached echo " + word + " >> /c/log && xargs < /c/log\n"
	}
	daemon, from := start(t, patient), "FROM "+s.ref("base")+"\n"
	requireLazyHit(t, s.build(daemon, from+appending("a")+appending("b"), s.importFlags()...), "a b")
	requireLazyHit(t, s.build(restarted(t, daemon, patient), from+appending("c")), "a b c")
}

// A cache mount with an owner is based on a layer, and BuildKit finds the mount by the ID of that layer's record.
func TestABuilderThatImportsItsOwnCacheKeepsItsRecords(t *testing.T) {
	s := newScene(t)
	for name, options := range map[string]harness.DaemonOptions{"lazy": patient, "not lazy": lazinessOff, "stock": {Program: harness.Buildkitd}} {
		s.run(name, func(s *scene) {
			isStock, attributes := options.Program == harness.Buildkitd, chunked
			if isStock {
				attributes = usersFlags
			}
			daemon, flags := start(s.T, options), harness.CacheFlags(s.ref("own"+strconv.Itoa(len(name))), attributes)
			for _, want := range []string{"1 1", "2 2"} {
				step := "FROM cached\nRUN --mount=type=cache,target=/a,uid=5 --mount=type=cache,target=/b,from=cached echo >> /a/n && echo >> /b/n && echo $(wc -l < /a/n) $(wc -l < /b/n) # " + want
				build := s.build(daemon, step, flags...)
				require.True(s, build.Printed(want), build.Progress)
			}
			require.NotRegexp(s, "[1-9] layers? mounted lazily", daemon.Log())
		})
	}
}

func TestALayerIsLazyOnOneThatWasBuiltHere(t *testing.T) {
	s := newScene(t)
	daemon := start(t, patient)
	s.build(daemon, "", s.cacheFlags(chunked)...)
	later := laterStampOf(s.buildAndStop(s.ours(), s.dockerfile(laterStamp), s.cacheFlags(chunked)...))
	build := s.build(daemon, laterStamp+`RUN echo "later $(cat /later)"`, s.importFlags()...)
	requireLazyHit(t, build, later)
	require.Contains(t, build.Progress, "1 layer mounted lazily")
}

func TestALocalCacheOutlastsOtherClients(t *testing.T) {
	s := newScene(t)
	dir := t.TempDir()
	s.buildAndStop(s.ours(), s.dockerfile(""), localFlags(dir, chunked)...)
	daemon, flags := start(t, patient), []string{"--import-cache", "type=local,keep-layers=false,src=" + dir}
	others := midStep(t, func() {
		for round := range 4 {
			_, err := daemon.Build(s.dockerfile(changedStep(round)), flags...)
			assert.NoError(t, err)
		}
	})
	requireLazyHit(t, s.build(daemon, "RUN "+others+" && wc -c < /app/big", flags...), "24000000")

	build := s.build(daemon, "RUN sha256sum /base/unread") // every earlier client has disconnected
	require.True(t, build.Printed(digest.FromBytes(harness.Content(2, 8<<20)).Encoded()+"  /base/unread"), build.Progress)

	build, err := daemon.Build(s.dockerfile(""), "--import-cache", "type=local,keep-layers=never,src="+dir)
	requireFailure(t, build, err, `keep-layers="never" is neither true nor false`)
}

func TestAnExportPassesOverALostBlob(t *testing.T) {
	s := newScene(t)
	dockerfile := s.dockerfile("FROM scratch\nCOPY --from=cached /stamp /")
	s.buildAndStop(s.ours(), dockerfile, s.cacheFlags(chunked)...)
	require.NoError(t, os.Remove(s.registry.BlobPath(s.bigLayer().Digest)))
	s.buildAndStop(s.ours(), dockerfile, append(s.importFlags(), harness.ExportFlags(s.ref("again"), chunked)...)...)
	_, executed := must(s.ours().Build(dockerfile, append(harness.ImportFlags(s.ref("again")), "--output", "type=local,dest="+t.TempDir())...))(t).Runs()
	require.Zero(t, executed)
}
