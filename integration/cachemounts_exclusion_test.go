package integration

// These tests check that an export holds no cache mount that it was not meant to.

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestAnExclusionMatchesTheIDOrTheTargetUnderAnyNamespace(t *testing.T) {
	s := newScene(t)
	dockerfile := func(version int) string {
		return s.onBase(fmt.Sprintf("RUN --mount=type=cache,id=login,target=/l --mount=type=cache,id=maven,target=/root/.m2 "+
			"--mount=type=cache,id=public,target=/p touch /l/%d /root/.m2/%[1]d /p/%[1]d\n", version))
	}
	namespace := []string{"--opt", "build-arg:BUILDKIT_CACHE_MOUNT_NS=org/repo"}
	daemon, fleet := s.ours(), start(t, harness.DaemonOptions{Env: []string{"LAZYLAYER_CACHE_MOUNTS_EXCLUDE=login;/root/.m2"}})
	for i, c := range []struct {
		daemon     *harness.Daemon
		attributes string
	}{{daemon, ",cache-mounts-exclude=login;/root/.m2"}, {daemon, ",cache-mounts-exclude=Login ~/.m2"}, {fleet, ""}} {
		name := fmt.Sprint("cache", i)
		must(c.daemon.Build(dockerfile(i), append(harness.ExportFlags(s.ref(name), withMounts+c.attributes), namespace...)...))(t)
		require.Equal(t, []string{"org/repo/public"}, s.storedIDs(name), c.attributes)
	}

	// A build that has no step with these mounts passes them on from its import.
	must(daemon.Build(dockerfile(9), append(s.cacheFlags(withMounts), namespace...)...))(t)
	require.Len(t, s.storedIDs("cache"), 3)
	must(fleet.Build(s.onBase("RUN true\n"), s.cacheFlags(withMounts)...))(t)
	require.Equal(t, []string{"org/repo/public"}, s.storedIDs("cache"))
}

func TestAMistypedOrMisplacedExclusionFailsTheBuild(t *testing.T) {
	s := newScene(t)
	daemon, cache := s.ours(), "type=registry,ref="+s.ref("cache")
	export := []string{"--export-cache", cache + "," + withMounts}
	for _, flags := range [][]string{
		{"--export-cache", cache + "," + withMounts + ",cachemounts-exclude=x"},
		{"--export-cache", cache + "," + withMounts + ",exclude-cache-mounts=x"},
		{"--export-cache", cache + "," + withMounts + ",exclude=x"},
		{"--export-cache", cache + "," + withMounts + ",cache-mounts-extract=x"},
		append([]string{"--import-cache", cache + ",cache-mounts-exclude=x"}, export...),
		append([]string{"--import-cache", cache + ",cache-mounts-include=x"}, export...),
		append([]string{"--output", "type=image,cache-mounts-exclude=x"}, export...),
		append([]string{"--opt", "cache-mounts-exclude=x"}, export...),
	} {
		build, err := daemon.Build(s.onBase(runWithMount+"touch /c/x\n"), flags...)
		require.Error(t, err, flags)
		require.Regexp(t, `is not one of cache-mounts,|belongs on a cache export`, build.Progress)
	}
	dir := contextDir(checkout(t, anHourAgo, map[string]string{"Dockerfile": s.onBase(runWithMount + "touch /c/x\n")}))
	buildx := currentBuildx(t, daemon.Address).Command("build", "--cache-from", cache+",cache-mounts-exclude=/c", "--cache-to", export[1], dir)
	progress, err := buildx.CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(progress), `on a cache import, the attribute "cache-mounts-exclude" is not one of`)
	_, err = s.registry.Manifest("cache", "latest")
	require.Error(t, err)

	_, err = host.StartDaemon(harness.DaemonOptions{Program: harness.Lazylayerd, Dir: tempDir(t), Env: []string{"LAZYLAYER_CACHE_MOUNT_EXCLUDE=x"}})
	require.ErrorContains(t, err, `"LAZYLAYER_CACHE_MOUNT_EXCLUDE" is neither`)
}

func TestAnExportHoldsNoMountThatOnlyAnotherBuildOpened(t *testing.T) {
	s := newScene(t)
	own := s.onBase(runWithMount + "touch /c/own\n")
	for name, c := range map[string]struct {
		options string
		isHit   bool
	}{"with another owner": {",uid=1000,mode=0700", false}, "a full hit": {"", true}} {
		s.run(name, func(s *scene) {
			repository := fmt.Sprint("cache-", c.isHit)
			flags, daemon := harness.CacheFlags(s.ref(repository), withMounts), s.ours()
			if c.isHit {
				s.buildAndStop(s.ours(), own, flags...)
			}
			must(daemon.Build(s.onBase("RUN --mount=type=cache,target=/c" + c.options + " touch /c/token\n")))(s.T)
			s.buildAndStop(daemon, own, flags...)
			require.Len(s, s.storedMounts(repository), 1)
			s.requireSaw("own", harness.DaemonOptions{}, s.onBase(runWithMount+"echo saw $(ls /c)\n"), flags)
		})
	}
}
