package integration

// These tests export and import cache mounts. Each step prints what it finds in its mount and what it leaves there.

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const withMounts = chunked + ",cache-mounts=true"

// describeMount prints a line for each entry under /c.
// It omits the size and link count of directories, because stock's mounts with an owner are overlays, which report others.
const describeMount = `describe() { cd /c; find . -type d | sort | xargs stat -c "$1 %n %f %u:%g %y"; ` +
	`find . ! -type d | sort | xargs -r stat -c "$1 %N %f %u:%g %s %h %y"; find . -type f -size -2000 | sort | xargs -r md5sum | sed "s/^/$1 /"; }; `

// mountStep returns a step that is never a cache hit. options is appended to the mount's target.
func mountStep(options, commands string) string {
	return fmt.Sprintf("RUN --mount=type=cache,target=/c%s set -e; : %d; %sdescribe found; %s; describe left\n", options, time.Now().UnixNano(), describeMount, commands)
}

const fillMount = `mkdir -p dir/sub empty gone/deep && seq 50000 > dir/numbers && head -c 9000000 /dev/urandom > big && echo a > dir/sub/a && ln dir/sub/a hard && ` +
	`ln -s dir/numbers soft && mkfifo pipe && touch nothing .wh.hard gone/deep/file && chown -R 12:34 dir && chmod 2750 dir && chmod 555 empty && chmod 711 .`

func (s *scene) onBase(steps ...string) string {
	return "FROM " + s.ref("base") + "\n" + strings.Join(steps, "")
}

func linesAfter(word string, build harness.Build) (lines []string) {
	for _, match := range regexp.MustCompile(`(?m)^#\d+ \d+\.\d+ `+word+` (.*)$`).FindAllStringSubmatch(build.Progress, -1) {
		lines = append(lines, match[1])
	}
	return lines
}

func requireFinds(t *testing.T, later, earlier harness.Build) {
	t.Helper()
	require.Greater(t, len(linesAfter("left", earlier)), 1, earlier.Progress)
	require.Equal(t, linesAfter("left", earlier), linesAfter("found", later), later.Progress)
}

func requireFindsNothing(t *testing.T, build harness.Build) {
	t.Helper()
	require.Len(t, linesAfter("found", build), 1, build.Progress)
}

type mountSummary struct {
	ID, From, Way          string
	Files                  int
	Size, Bytes, SentBytes int64
	Exported               bool
}

// fresh builds on a new daemon, and also returns the cache mounts in the build summary.
func (s *scene) fresh(options harness.DaemonOptions, dockerfile string, flags ...string) (harness.Build, []mountSummary) {
	s.Helper()
	path := filepath.Join(tempDir(s.T), "summary.json")
	options.Env = append(slices.Clone(options.Env), "LAZYLAYER_SUMMARY_FILE="+path)
	build := s.buildAndStop(start(s.T, options), dockerfile, flags...)
	return build, decode[struct{ CacheMounts []mountSummary }](s.T, must(os.ReadFile(path))(s.T)).CacheMounts
}

// inFreshMount runs one mountStep on a new daemon, importing and exporting the scene's cache.
func (s *scene) inFreshMount(commands string) harness.Build {
	s.Helper()
	return s.buildAndStop(s.ours(), s.onBase(mountStep("", commands)), s.cacheFlags(withMounts)...)
}

type storedMount struct {
	ID               string
	Files            int
	Size, StoredSize int64
	Blobs            []digest.Digest
}

func (s *scene) storedMounts(repository string) []storedMount {
	return reported[struct{ CacheMounts []storedMount }](s.T, "inspect", s.ref(repository)).CacheMounts
}

func (s *scene) storedIDs(repository string) (ids []string) {
	for _, mount := range s.storedMounts(repository) {
		ids = append(ids, mount.ID)
	}
	return ids
}

func TestEveryBackendCarriesCacheMounts(t *testing.T) {
	onEveryBackend(t, func(s *scene, b backend, cache testCache) {
		last, mounts := s.fresh(harness.DaemonOptions{}, s.onBase(mountStep("", fillMount)), cache.flags(withMounts)...)
		requireFindsNothing(s.T, last)
		require.Equal(s, "empty", mounts[0].Way)
		require.Greater(s, mounts[0].SentBytes, int64(9_000_000))
		for _, change := range []string{
			"rm -r gone soft && mv dir/numbers moved && echo new > dir/new && mkdir gone && echo again > gone/again && chmod 600 nothing",
			"rm -r hard dir/sub && echo file > dir/sub && rm nothing && mkdir nothing && echo more >> moved",
			"true",
		} {
			build, mounts := s.fresh(harness.DaemonOptions{}, s.onBase(mountStep("", change)), cache.forOneBuild().flags(withMounts)...)
			requireFinds(s.T, build, last)
			require.Equal(s, map[bool]string{true: "lazy", false: "extracted"}[b.isLazy], mounts[0].Way)
			require.Less(s, mounts[0].Bytes, int64(9_200_000), "nothing is fetched twice")
			require.Equal(s, b.isLazy, mounts[0].Bytes < 1<<20, "fetched: %d", mounts[0].Bytes)
			require.True(s, mounts[0].Exported && mounts[0].ID == "/c" && mounts[0].From != "" && mounts[0].Size > 9_000_000, "%+v", mounts)
			require.Less(s, mounts[0].SentBytes, int64(200_000))
			require.Regexp(s, `lazylayer: cache mount "/c" starts from .*cache.*: 9.29MB in \d+ files`, build.Progress)
			require.Regexp(s, `lazylayer: cache mount "/c": 9.29MB in \d+ files, \S+B fetched, \S+B sent`, build.Progress)
			last = build
		}
		stock := s.buildAndStop(s.stock(), last.Dockerfile, cache.flags(usersFlags+",cache-mounts=true")...)
		require.Empty(s, linesAfter("found", stock), "stock must get its hit")
	})
}

func TestCacheMountsTravelOnEveryKindOfDaemon(t *testing.T) {
	s := newScene(t)
	daemons := []struct {
		way     string
		options harness.DaemonOptions
	}{
		{"empty", lazinessOff},
		{"lazy", harness.DaemonOptions{Rootful: os.Geteuid() == 0}},
		{"extracted", harness.DaemonOptions{Config: "[worker.oci]\nsnapshotter = 'native'\n"}},
		{"lazy", harness.DaemonOptions{}},
		{"extracted", lazinessOff},
	}
	for name, options := range map[string]string{"plain": "", "owned": ",uid=12,gid=34,mode=0775"} {
		s.run(name, func(s *scene) {
			var last harness.Build
			for i, d := range daemons {
				change := fmt.Sprintf("rm -rf gone && mkdir gone && echo %d > gone/%[1]d && echo %[1]d >> dir/numbers", i)
				if i == 0 {
					change = fillMount
				}
				build, mounts := s.fresh(d.options, s.onBase(mountStep(options, change)), harness.CacheFlags(s.ref(name), "cache-mounts=true")...)
				if require.Equal(s, d.way, mounts[0].Way, build.Progress); i > 0 {
					requireFinds(s.T, build, last)
				}
				last = build
			}
		})
	}
}

func TestAnExportSendsOnlyNewContent(t *testing.T) {
	s := newScene(t)
	s.inFreshMount(fillMount)
	s.link.TakeTraffic()
	last := s.inFreshMount("find . -type f -exec touch {} + && cp big copy && mv big dir/renamed && cat copy > rewritten")
	require.Less(t, s.link.TakeTraffic().BytesUp, int64(100_000))
	require.Regexp(t, `\.\d*[1-9]\d{0,3} `, strings.Join(linesAfter("left", last), "\n"), "the test must see nanoseconds")
	build := s.inFreshMount("cmp copy dir/renamed && cmp copy rewritten && printf X | dd of=hard conv=notrunc && touch -r dir/sub/a hard")
	requireFinds(t, build, last)
	requireFinds(t, s.inFreshMount("true"), build) // the change above kept the file's size and time
}

func TestAMountThatNoStepOpensIsPassedOnUnread(t *testing.T) {
	s := newScene(t)
	first := s.inFreshMount(fillMount)
	stored := s.storedMounts("cache")
	another := s.onBase("RUN echo another target\n")
	for _, dockerfile := range []string{first.Dockerfile, another} {
		s.link.TakeTraffic()
		build := s.buildAndStop(s.ours(), dockerfile, s.cacheFlags(withMounts)...)
		require.Contains(t, build.Progress, `cache mount "/c": 9.29MB in 14 files, passed on from registry cache`)
		for _, request := range s.link.TakeTraffic().Requests {
			require.False(t, request.Method == http.MethodGet && slices.Contains(stored[0].Blobs, digest.Digest(filepath.Base(request.URI))), request.URI)
		}
		require.Equal(t, stored, s.storedMounts("cache"))
	}
	other := startRegistry(t, t.TempDir()).Address + "/cache"
	s.buildAndStop(s.ours(), another, append(s.importFlags(), harness.ExportFlags(other, withMounts)...)...)
	requireFinds(t, s.buildAndStop(s.ours(), s.onBase(mountStep("", "true")), harness.ImportFlags(other)...), first)
}

func TestAProfileOutlivesAMountsChanges(t *testing.T) {
	s := newScene(t)
	step := func(commands string) {
		s.buildAndStop(s.ours(), s.onBase("RUN --mount=type=cache,target=/c cd /c && "+commands+"\n"), s.cacheFlags(withMounts)...)
	}
	step("for i in $(seq 10 49); do head -c 1000000 /dev/urandom > $i; done")
	step("cat 10 30 > /dev/null")
	// After this step most of the pack is unused, so the export moves the remaining files to a new pack.
	step("mv 10 moved && cat 30 > /dev/null && rm 1? 2? 4? && head -c 1000000 /dev/urandom > new")
	require.Less(t, s.storedMounts("cache")[0].StoredSize, int64(13_000_000))
	// The listing also names the last build's commands.
	s.buildAndStop(s.ours(), s.onBase("RUN --network=none --mount=type=cache,target=/c sleep 2\n"), s.cacheFlags(withMounts)...)
	_, mounts := s.fresh(harness.DaemonOptions{}, s.onBase("RUN --mount=type=cache,target=/c sleep 2\n"), s.cacheFlags(withMounts)...)
	require.InDelta(t, 3_000_000, mounts[0].Bytes, 300_000, "what was read or written, and no more")
	require.Zero(t, mounts[0].SentBytes, "a mount that has not changed keeps its listing")
	_, mounts = s.fresh(harness.DaemonOptions{}, s.onBase("RUN --mount=type=cache,target=/c sleep 2.1\n"), s.importFlags()...)
	require.InDelta(t, 3_000_000, mounts[0].Bytes, 300_000, "a step that reads nothing leaves the profile alone")
}

func TestMountsAreToldApartAsInStock(t *testing.T) {
	s := newScene(t)
	mounts := []string{"", ",id=named", ",id=named,uid=12", ",id=named,uid=12,gid=34", ",id=named,mode=0777", ",id=l,sharing=locked", ",id=p,sharing=private", ",id=a:b"}
	dockerfile := func(version int) (text string) {
		for i, options := range mounts {
			text += fmt.Sprintf("RUN --mount=type=cache,target=/c%s echo saw %d $(stat -c %%u:%%g:%%a /c) $(ls /c) && touch /c/%[2]d.%d\n", options, i, version)
		}
		return "FROM " + s.ref("base") + " AS first\n" + text + "FROM first\nUSER 12:34\n" +
			fmt.Sprintf("RUN --mount=type=cache,target=/a,id=named,uid=12 --mount=type=cache,target=/b,id=named,ro echo saw $(ls /a /b) && touch /a/user%d && ! touch /b/no\n", version)
	}
	warm := s.stock()
	for version := range 3 {
		want := linesAfter("saw", must(warm.Build(dockerfile(version)))(t))
		require.Len(t, want, len(mounts)+1)
		require.Equal(t, want, linesAfter("saw", s.buildAndStop(s.ours(), dockerfile(version), s.cacheFlags(withMounts)...)))
	}
	require.Len(t, s.storedMounts("cache"), len(mounts))
	require.Regexp(t, `(?m)^named +12:34 0755 +4 `, printed(t, "inspect", s.ref("cache")))
}

func TestAMountThatStartsFromAStageSaysThatItStays(t *testing.T) {
	s := newScene(t)
	build := s.buildAndStop(s.ours(), "FROM "+s.ref("base")+" AS source\n"+s.onBase(mountStep(",from=source,source=/base", "touch new")), s.cacheFlags(withMounts)...)
	require.Contains(t, build.Progress, `cache mount "/c" does not travel with the cache: it starts from another stage or image`)
	require.Empty(t, s.storedMounts("cache"))
}

func TestPlatformsShareTheirMounts(t *testing.T) {
	s := newScene(t)
	for version, want := range []string{"saw 0 0", "saw 2 1", "saw 4 2"} {
		build := s.buildAndStop(s.ours(), fmt.Sprintf(`FROM --platform=$BUILDPLATFORM %s
ARG TARGETARCH
RUN --mount=type=cache,target=/shared --mount=type=cache,target=/own,id=own-$TARGETARCH \
    echo saw $(ls /shared | grep -vc '^%d') $(ls /own | wc -l) && touch /shared/%[2]d$TARGETARCH /own/%[2]d && sleep 0.3
`, s.ref("base"), version), append(s.cacheFlags(withMounts), "--opt", "platform=linux/"+runtime.GOARCH+",linux/riscv64")...)
		require.Equal(t, []string{want[4:], want[4:]}, linesAfter("saw", build))
	}
}

func TestTheTargetsOfABakeShareAMount(t *testing.T) {
	s := newScene(t)
	dir := t.TempDir()
	var targets string
	for _, name := range []string{"quick", "slow"} {
		cache := "type=registry,ref=" + s.ref(name)
		targets += fmt.Sprintf("target %q {\n target = %[1]q\n cache-from = [%q]\n cache-to = [\"%[2]s,%s\"]\n}\n", name, cache, withMounts)
	}
	require.NoError(t, os.WriteFile(dir+"/docker-bake.hcl", []byte(targets), 0o644))
	for version, want := range []string{"", " 0quick 0slow"} {
		dockerfile := ""
		for name, pause := range map[string]int{"quick": 2, "slow": 3} {
			dockerfile += fmt.Sprintf("FROM %s AS %s\nRUN sleep %[4]d.%[3]d\nRUN --mount=type=cache,target=/c echo saw %[2]s $(ls /c | grep -v ^%[3]d) && sleep 2 && touch /c/%[3]d%[2]s\n", s.ref("base"), name, version, pause)
		}
		require.NoError(t, os.WriteFile(dir+"/Dockerfile", []byte(dockerfile), 0o644))
		daemon := s.ours()
		bake := currentBuildx(t, daemon.Address).Command("bake", "--progress=plain", "quick", "slow")
		bake.Dir = dir
		progress, err := bake.CombinedOutput()
		require.NoError(t, err, "%s", progress)
		require.ElementsMatch(t, []string{"quick" + want, "slow" + want}, linesAfter("saw", harness.Build{Progress: string(progress)}))
		require.Equal(t, 2*version+2, s.storedMounts("slow")[0].Files)
		require.NoError(t, daemon.Stop())
	}
}

func TestTheFirstImportThatHasAMountWins(t *testing.T) {
	s := newScene(t)
	dockerfile := func(name string, targets ...string) (text string) {
		for _, target := range targets {
			text += fmt.Sprintf("RUN --mount=type=cache,target=/%s echo saw %[1]s $(ls /%[1]s) && touch /%[1]s/%s\n", target, name)
		}
		return s.onBase(text)
	}
	s.buildAndStop(s.ours(), dockerfile("main", "a", "b"), harness.ExportFlags(s.ref("main"), withMounts)...)
	s.buildAndStop(s.ours(), dockerfile("branch", "a"), harness.ExportFlags(s.ref("branch"), withMounts)...)
	slow := s.front(func(*http.Request) { time.Sleep(100 * time.Millisecond) })
	imports := slices.Concat(harness.ImportFlags(s.ref("new")), harness.ImportFlags(slow+"/branch"), harness.ImportFlags(s.ref("main")))
	require.Equal(t, []string{"a branch", "b main"}, linesAfter("saw", s.buildAndStop(s.ours(), dockerfile("now", "a", "b"), imports...)))
}

func TestNoCacheStartsAMountEmpty(t *testing.T) {
	s := newScene(t)
	s.inFreshMount(fillMount)
	daemon := s.ours()
	require.NotEmpty(t, linesAfter("found", must(daemon.Build(s.onBase(mountStep("", "true")), s.importFlags()...))(t))[1])
	for _, daemon := range []*harness.Daemon{daemon, s.ours()} {
		build := s.buildAndStop(daemon, s.onBase(mountStep("", "touch only")), append(s.cacheFlags(withMounts), "--no-cache")...)
		requireFindsNothing(t, build)
		requireFinds(t, s.inFreshMount("true"), build)
	}
}

func TestOnlyMountsThatWereAskedForAreExported(t *testing.T) {
	s := newScene(t)
	dockerfile := s.onBase("RUN --mount=type=cache,target=/root/.cache/go-build --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/s,id=secrets " +
		"touch /root/.cache/go-build/x /go/pkg/mod/x /s/x\n")
	daemon, fleet := s.ours(), start(t, harness.DaemonOptions{Env: []string{"LAZYLAYER_CACHE_MOUNTS= On\r", "LAZYLAYER_CACHE_MOUNTS_EXCLUDE=secrets"}})
	must(daemon.Build(s.onBase(mountStep(",id=another-builds", "touch x"))))(t)
	must(daemon.Build(dockerfile, s.cacheFlags(withMounts)...))(t)
	for i, c := range []struct {
		daemon     *harness.Daemon
		attributes string
		want       []string
	}{
		{daemon, chunked, nil},
		{daemon, "cache-mounts-include=secrets", nil},
		{daemon, "cache-mounts=true", []string{"/go/pkg/mod", "/root/.cache/go-build", "secrets"}},
		{daemon, "cache-mounts=true,cache-mounts-exclude=secrets; /go/pkg/mod/", []string{"/root/.cache/go-build"}},
		{daemon, "cache-mounts=true,cache-mounts-include=*go*,cache-mounts-exclude=*build", []string{"/go/pkg/mod"}},
		{fleet, chunked, []string{"/go/pkg/mod", "/root/.cache/go-build"}},
		{fleet, "cache-mounts=false", nil},
	} {
		name := fmt.Sprint("cache", i)
		must(c.daemon.Build(dockerfile, append(s.importFlags(), harness.ExportFlags(s.ref(name), c.attributes)...)...))(t)
		require.Equal(t, c.want, s.storedIDs(name), c.attributes)
	}
	for attributes, want := range map[string]string{
		"type=registry,ref=" + s.ref("cache") + ",cache-mounts=maybe":                      `cache-mounts="maybe" is neither true nor false`,
		"type=registry,ref=" + s.ref("cache") + ",cache-mounts=true,cache-mount-exclude=x": `"cache-mount-exclude" is not one of cache-mounts,`,
		"type=registry,ref=" + s.ref("cache") + ",cache-mounts-max-size=5":                 `cache-mounts-max-size="5" is not a size`,
		"type=inline,cache-mounts=true":                                                    "an inline cache cannot hold cache mounts",
	} {
		build, err := daemon.Build(dockerfile, "--export-cache", attributes)
		require.Error(t, err)
		require.Contains(t, build.Progress, want)
	}
	refusing := must(s.ours().Build(s.onBase(mountStep(",id=secrets", "true")), "--import-cache", "type=registry,cache-mounts=false,ref="+s.ref("cache")))(t)
	requireFindsNothing(t, refusing)
}

func TestAMountCanBeExtractedToBeAPlainDirectory(t *testing.T) {
	s := newScene(t)
	first := s.inFreshMount(fillMount)
	const asOnlyInADirectory = `echo saw $(stat -c %h dir) && i=$(stat -c %i dir/numbers) && mv dir renamed && test $i = $(stat -c %i renamed/numbers) && echo b >> hard && echo saw $(cat renamed/sub/a)`
	build := s.buildAndStop(s.ours(), s.onBase(mountStep("", asOnlyInADirectory)), "--import-cache", "type=registry,cache-mounts-extract=/c,ref="+s.ref("cache"))
	requireFinds(t, build, first)
	require.Equal(t, []string{"3", "a b"}, linesAfter("saw", build))
	require.Contains(t, build.Progress, "extracted: cache-mounts-extract asks for that")
}

func TestTheSizeCapDropsWhatWasUsedLeastRecently(t *testing.T) {
	s := newScene(t)
	step := func(id, commands string) string {
		return "RUN --mount=type=cache,target=/c,id=" + id + " cd /c && " + commands + "\n"
	}
	write := func(names string) string {
		return "for f in " + names + "; do head -c 1000000 /dev/urandom > $f; sleep 0.02; done"
	}
	build := func(steps ...string) harness.Build {
		return s.buildAndStop(s.ours(), s.onBase(steps...), s.cacheFlags(withMounts+",cache-mounts-max-size=4MiB")...)
	}
	build(step("go-build", write("a b c d")))
	require.Contains(t, build(step("go-build", "touch a && "+write("e f"))).Progress, `cache mount "go-build" is exported without 2 files: "cache-mounts-max-size leaves out`)
	require.Equal(t, []string{"a d e f"}, linesAfter("saw", build(step("go-build", "echo saw $(ls)"))))

	// Other kinds of mount could break if they lost single files, so the cap drops them entirely.
	require.Contains(t, build(step("modules", write("a b"))).Progress, `cache mount "go-build" is not exported`)
	require.Equal(t, []string{"modules"}, s.storedIDs("cache"))
	require.Contains(t, build(step("modules", write("c d e"))).Progress, "it is larger than its cap")
	require.Empty(t, s.storedIDs("cache"))
}

func TestADaemonKeepsAndCompletesAMountThatItHasImported(t *testing.T) {
	s := newScene(t)
	for name, options := range map[string]string{"plain": "", "owned": ",uid=12"} {
		s.run(name, func(s *scene) {
			flags := harness.CacheFlags(s.ref(name), withMounts)
			last := s.buildAndStop(s.ours(), s.onBase(mountStep(options, fillMount)), flags...)
			next := func(daemon *harness.Daemon, commands string, flags ...string) {
				build := must(daemon.Build(s.onBase(mountStep(options, commands)), flags...))(s.T)
				requireFinds(s.T, build, last)
				last = build
			}
			state := harness.DaemonOptions{Dir: tempDir(s.T), Env: []string{"LAZYLAYER_TEST_DELAY=1h"}}
			daemon := start(s.T, state)
			next(daemon, "rm -r gone && mkdir gone && head -c 3000000 /dev/urandom > gone/new", flags...)
			next(daemon, "rm soft", flags...)
			require.Regexp(s, `fetched, [\d.]+k?B sent`, last.Progress)
			require.NoError(s, daemon.Stop())
			daemon = start(s.T, state)
			next(daemon, "echo after a restart >> dir/numbers")
			require.NoError(s, daemon.Stop())

			daemon = start(s.T, impatient(harness.DaemonOptions{Dir: state.Dir}))
			require.NoError(s, daemon.AwaitLog("is a native directory", 2, time.Minute))
			next(daemon, "md5sum big > sum && i=$(stat -c %i dir/numbers) && mv dir renamed && test $i = $(stat -c %i renamed/numbers)", flags...)
			require.Regexp(s, `fetched, [\d.]+k?B sent`, last.Progress)
			next(s.ours(), "md5sum -c sum", flags...)
		})
	}
}

func TestAMountFromALocalCacheOutlastsItsClient(t *testing.T) {
	s := newScene(t)
	cache := backends["local"].start(s)
	first := s.buildAndStop(s.ours(), s.onBase(mountStep("", fillMount+" && md5sum big > sum")), cache.flags(withMounts)...)
	daemon := s.ours()
	requireFinds(t, must(daemon.Build(s.onBase(mountStep("", "true")), cache.importFlags()...))(t), first)
	requireFinds(t, must(daemon.Build(s.onBase(mountStep("", "md5sum -c sum"))))(t), first)
}

func TestAPruneLeavesNothingOfAMount(t *testing.T) {
	s := newScene(t)
	first := s.inFreshMount(fillMount)
	daemon := start(t, harness.DaemonOptions{Env: []string{"LAZYLAYER_TEST_DELAY=1h"}})
	for range 2 {
		requireFinds(t, must(daemon.Build(s.onBase(mountStep("", "cat big > /dev/null && touch added")), s.importFlags()...))(t), first)
		require.Eventually(t, func() bool {
			must(harness.Output(daemon.Buildctl("prune", "--all")))(t)
			return lazyMounts(t, daemon) == 0 && must(host.DiskUsed(daemon))(t) < 2<<20
		}, 30*time.Second, 200*time.Millisecond)
	}
}

func TestTheToolsPassOverCacheMounts(t *testing.T) {
	s := newScene(t)
	first := s.buildAndStop(s.ours(), s.onBase(mountStep("", fillMount)), s.cacheFlags("cache-mounts=true")...)
	convert(t, s.ref("cache"), s.ref("converted"))
	require.Equal(t, s.storedMounts("cache"), s.storedMounts("converted"))
	printed(t, "verify", s.ref("converted"))
	requireFinds(t, s.buildAndStop(s.ours(), s.onBase(mountStep("", "true")), harness.ImportFlags(s.ref("converted"))...), first)
	require.Regexp(t, `(?m)^CACHE MOUNT .*\n/c +- +14 +9.29MB +9.\d+MB +2 +20`, printed(t, "inspect", s.ref("cache")))
}
