package integration

// These tests check that a cache mount is only an optimisation: a build must stay correct if the mount is damaged.

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const mountAnnotation = "io.github.lazylayer.cache-mount"

func (s *scene) tableOfMounts() digest.Digest {
	layers := s.cacheLayers()
	return layers[slices.IndexFunc(layers, func(l ocispec.Descriptor) bool { return l.Annotations[mountAnnotation] == "table-v1" })].Digest
}

func TestADamagedMountStartsEmptyAndIsReplaced(t *testing.T) {
	t.Parallel()
	const table, listing, pack = -1, 0, 1
	for name, c := range map[string]struct {
		blob int
		// fromEnd is the distance of the flipped byte from the blob's end. Zero deletes the blob instead.
		fromEnd int64
		options harness.DaemonOptions
	}{
		"lost table": {blob: table}, "lost listing": {blob: listing}, "lost pack": {blob: pack}, "lost pack, extracted": {pack, 0, lazinessOff},
		"corrupt table": {blob: table, fromEnd: 9}, "corrupt listing": {blob: listing, fromEnd: 9}, "corrupt index": {blob: pack, fromEnd: 200},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.inFreshMount(fillMount)
			blob := s.tableOfMounts()
			if c.blob != table {
				blob = s.storedMounts("cache")[0].Blobs[c.blob]
			}
			if path := s.registry.BlobPath(blob); c.fromEnd == 0 {
				require.NoError(t, os.Remove(path))
			} else {
				s.flipByte(blob, must(os.Stat(path))(t).Size()-c.fromEnd)
			}
			build, _ := s.fresh(c.options, s.onBase(mountStep("", "touch new")), s.cacheFlags(withMounts)...)
			requireFindsNothing(t, build)
			require.Regexp(t, `lazylayer: (cache mount "/c" cannot start from|the cache mounts in) registry cache`, build.Progress)
			requireFinds(t, s.inFreshMount("true"), build)
		})
	}
}

func TestADamagedMountGivesWayToTheNextImports(t *testing.T) {
	s := newScene(t)
	main := s.inFreshMount(fillMount)
	s.buildAndStop(s.ours(), s.onBase(mountStep("", "echo more > more")), harness.ExportFlags(s.ref("branch"), withMounts)...)
	require.NoError(t, os.Remove(s.registry.BlobPath(s.storedMounts("branch")[0].Blobs[1])))
	requireFinds(t, s.buildAndStop(s.ours(), s.onBase(mountStep("", "true")), append(harness.ImportFlags(s.ref("branch")), s.importFlags()...)...), main)
}

// carefulStep records each of its runs in /runs. If a read fails, the step leaves a wrong checksum in its cache mount.
const carefulStep = `RUN --mount=type=cache,target=/c echo run >> /runs; %s; cd /c; test -f numbers || seq 3000000 > numbers; ` +
	`md5sum < numbers > sum.new; mv sum.new sum; echo saw $(cat /runs sum)` + "\n"

func (s *scene) carefulBuild(daemon *harness.Daemon, before string, flags ...string) (harness.Build, error) {
	return daemon.Build(s.onBase(strings.Replace(carefulStep, "%s", before, 1)), flags...)
}

func TestAStepRunsAgainIfItsMountCannotBeRead(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(s *scene, pack string){
		"corrupt": func(s *scene, pack string) { flipByteOf(s.T, pack, must(os.Stat(pack))(s.T).Size()/2) },
		"lost":    func(_ *scene, pack string) { _ = os.Remove(pack) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			want := linesAfter("saw", must(s.carefulBuild(s.ours(), "true", s.cacheFlags(withMounts)...))(t))
			// Record an access profile that covers little of the large file, so that the rest is
			// downloaded only on demand.
			s.buildAndStop(s.ours(), s.onBase("RUN --mount=type=cache,target=/c cat /c/sum\n"), s.cacheFlags(withMounts)...)
			pack, daemon := s.registry.BlobPath(s.storedMounts("cache")[0].Blobs[1]), s.ours()
			build := must(s.carefulBuild(daemon, midStep(t, sync.OnceFunc(func() { damage(s, pack) })), s.cacheFlags(withMounts)...))(t)
			saw := linesAfter("saw", build) // the first run may print before it fails
			require.Equal(t, want, saw[len(saw)-1:], build.Progress)
			require.Contains(t, build.Progress, `cache mount "/c" is dropped, since a read from it failed`)
			require.Contains(t, build.Progress, "lazylayer: the step runs again")

			// The new export has the same files, but must not refer to the blob that is damaged in the registry.
			build = must(s.carefulBuild(s.ours(), ": again", s.importFlags()...))(t)
			require.Equal(t, want, linesAfter("saw", build))
			require.Regexp(t, `cache mount "/c" starts from .* mounted lazily`, build.Progress)
			require.NotContains(t, build.Progress, "runs again")
		})
	}
}

func TestAMountIsDroppedIfItsServerOrItsDaemonDiesUnderAStep(t *testing.T) {
	s := newScene(t)
	first := s.inFreshMount(fillMount)
	for _, victim := range []string{"server", "daemon"} {
		s.run(victim, func(s *scene) {
			state := harness.DaemonOptions{Dir: tempDir(s.T)}
			daemon := start(s.T, state)
			kill := midStep(s.T, func() {
				server, parent := fuseServer(s.T, daemon)
				_ = syscall.Kill(map[string]int{"server": server, "daemon": parent}[victim], syscall.SIGKILL)
			})
			_, err := daemon.Build(s.onBase(mountStep("", "touch doubtful && "+kill+" && sleep 5")), s.importFlags()...)
			require.Error(s, err)
			if victim == "daemon" {
				_ = daemon.Stop() // the daemon has already been killed
				daemon = start(s.T, state)
			}
			requireFinds(s.T, must(daemon.Build(s.onBase(mountStep("", "true")), s.importFlags()...))(s.T), first)
		})
	}
}

func TestAKeptMountWhoseCacheHasGoneIsDropped(t *testing.T) {
	s := newScene(t)
	s.inFreshMount(fillMount)
	daemon := start(t, harness.DaemonOptions{Env: []string{"LAZYLAYER_TEST_DELAY=1h"}})
	must(daemon.Build(s.onBase(mountStep("", "touch new")), s.importFlags()...))(t)
	require.NoError(t, os.Remove(s.registry.BlobPath(s.storedMounts("cache")[0].Blobs[1])))
	build := must(daemon.Build(s.onBase(mountStep("", "true"))))(t)
	requireFindsNothing(t, build)
	require.Contains(t, build.Progress, `lazylayer: cache mount "/c" is dropped`)
}

func TestTheRestOfTheCacheIsWrittenIfItsMountsCannotBe(t *testing.T) {
	s := newScene(t)
	requireHit := func(s *scene, build harness.Build, ref string) {
		require.Empty(s, linesAfter("found", s.buildAndStop(s.stock(), build.Dockerfile, harness.ImportFlags(ref)...)))
	}
	s.run("a refused manifest", func(s *scene) {
		front := s.limitedRegistry(refuseWith(harness.ManifestTooLarge), func(_ ocispec.Manifest, text []byte) bool { return !strings.Contains(string(text), mountAnnotation) })
		build := s.buildAndStop(s.ours(), s.onBase(mountStep("", fillMount)), harness.CacheFlags(front+"/cache", withMounts)...)
		require.Contains(s, build.Progress, "lazylayer: the cache is exported without its cache mounts")
		requireHit(s, build, s.ref("cache"))
	})
	s.run("a refused pack", func(s *scene) {
		front := s.faultyFront(onlyWhile(func(r *http.Request) bool { return r.ContentLength > 9_000_000 }, answerWith(http.StatusForbidden)))
		build := s.buildAndStop(s.ours(), s.onBase(mountStep("", fillMount)), harness.CacheFlags(front+"/quota", "cache-mounts=true")...)
		require.Contains(s, build.Progress, "lazylayer: the cache is exported without its cache mounts")
		requireHit(s, build, s.ref("quota"))
	})
	s.run("a file that cannot be stored", func(s *scene) {
		build := s.buildAndStop(s.ours(), s.onBase(mountStep("", "mkdir -p $(printf %0200d/ $(seq 16))"), mountStep(",id=sound", "touch x")), harness.CacheFlags(s.ref("device"), withMounts)...)
		require.Regexp(s, `cache mount "/c" is not exported: .*path in it has more than`, build.Progress)
		require.Equal(s, []string{"sound"}, s.storedIDs("device"))
	})
	s.run("a pack that has been collected", func(s *scene) {
		flags := harness.CacheFlags(s.ref("collected"), withMounts)
		first := s.buildAndStop(s.ours(), s.onBase(mountStep("", fillMount), mountStep(",id=sound", "echo x > x")), flags...)
		require.NoError(s, os.Remove(s.registry.BlobPath(s.storedMounts("collected")[0].Blobs[1])))
		require.Contains(s, s.buildAndStop(s.ours(), first.Dockerfile, flags...).Progress, `cache mount "/c" is not exported`)
		require.Len(s, linesAfter("found", s.buildAndStop(s.ours(), s.onBase(mountStep(",id=sound", "true")), flags...)), 3)
		require.Equal(s, []string{"sound"}, s.storedIDs("collected"))
	})
}

// Each file in the mount is named after its digest. Each step verifies all files, touches some, and adds one.
func TestConcurrentBuildsShareSoundMountsUnderTheRaceDetector(t *testing.T) {
	s := newScene(t)
	sharings := []string{"shared", "shared", "locked", "private"}
	dockerfile := func(sharing string) string {
		return s.onBase(fmt.Sprintf(`RUN --mount=type=cache,target=/c,id=%s,sharing=%[1]s set -e; cd /c; : %d; `+
			`for f in $(ls); do echo "$f  $f" | md5sum -c; done; touch -c [0-7]*; `+
			`new=$(mktemp -p . .XXXXXX); head -c 300000 /dev/urandom > $new; mv $new $(md5sum < $new | cut -c1-32)`+"\n", sharing, time.Now().UnixNano()))
	}
	for _, sharing := range sharings {
		s.buildAndStop(s.ours(), dockerfile(sharing), s.cacheFlags(withMounts)...)
	}
	daemon := start(t, impatient(harness.DaemonOptions{Program: harness.LazylayerdWithRace}))
	for round := range 3 {
		var builds errgroup.Group
		for i, sharing := range sharings {
			builds.Go(func() error {
				build, err := daemon.Build(dockerfile(sharing), append(s.importFlags(), harness.ExportFlags(s.ref(fmt.Sprint("cache", i)), withMounts)...)...)
				if err == nil && (!strings.Contains(build.Progress, ": OK") || strings.Contains(build.Progress, "is not exported")) {
					err = fmt.Errorf("a mount was empty, or is not exported:\n%s", build.Progress)
				}
				return err
			})
		}
		require.NoError(t, builds.Wait())
		if round == 0 {
			must(harness.Output(daemon.Buildctl("prune", "--filter", "type==exec.cachemount")))(t)
		}
	}
	require.NotContains(t, daemon.Log(), "DATA RACE")
	for i, sharing := range sharings {
		build := s.buildAndStop(s.ours(), dockerfile(sharing), harness.ImportFlags(s.ref(fmt.Sprint("cache", i)))...)
		require.GreaterOrEqual(t, strings.Count(build.Progress, ": OK"), 3, build.Progress)
	}
}
