package integration

// These tests run several jobs against one cache name. Each step prints "ran" and its name unless it is a hit.

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// named returns another cache on the same server.
func (c testCache) named(name string) testCache {
	kind, _, _ := strings.Cut(strings.TrimPrefix(c.from, "type="), ",")
	suffix := map[string]string{"registry": ":", "local": "/", "s3": ",name=", "azblob": ",name=", "gha": ",scope="}[kind] + name
	return testCache{from: c.from + suffix, to: c.to + suffix}
}

func (c testCache) isLocal() bool { return strings.HasPrefix(c.to, "type=local") }

func (c testCache) exportFlags(attributes string) []string {
	return []string{"--export-cache", c.to + ",mode=max," + attributes}
}

// team is a scene with a small base image, a cache, and one builder.
type team struct {
	*scene
	from    string // the first line of a stage, without its name
	cache   testCache
	builder *harness.Daemon
}

// newTeam returns a team whose cache is the scene's.
func newTeam(t *testing.T) team {
	s := newScene(t)
	return team{s, s.pushSmallBase(), backends["registry"].start(s), start(t, patient)}
}

// testJob is one job of a pipeline, at one commit.
type testJob struct {
	target, dockerfile string
	flags              []string
}

const endOfStage = "# the end of the stage\n"

func (m team) stage(name string, steps ...string) string {
	return m.from + " AS " + name + "\n" + strings.Join(steps, "") + endOfStage
}

// job returns a job with one stage.
func (m team) job(target string, steps ...string) testJob {
	return testJob{target: target, dockerfile: m.stage(target, steps...)}
}

// then adds a step to the end of each stage.
func (j testJob) then(step string) testJob {
	j.dockerfile = strings.ReplaceAll(j.dockerfile, endOfStage, step+endOfStage)
	return j
}

func (j testJob) with(flags ...string) testJob {
	j.flags = slices.Concat(j.flags, flags)
	return j
}

func (j testJob) withFiles(t *testing.T, files map[string]string) testJob {
	return j.with(checkout(t, time.Now(), files)...)
}

func (j testJob) runOn(daemon *harness.Daemon, flags ...string) (harness.Build, error) {
	return daemon.Build(j.dockerfile, slices.Concat([]string{"--opt", "target=" + j.target}, j.flags, flags)...)
}

// namedStep returns a step whose layer differs whenever it runs. options are the flags of RUN.
func namedStep(name, options, commands string) string {
	return fmt.Sprintf("RUN %s set -e; echo ran %s; cat /proc/sys/kernel/random/uuid > /stamp; %s\n", options, name, commands)
}

func stampStep(name string) string { return namedStep(name, "", "true") }

func sizedStep(name string, size int) string {
	return namedStep(name, "", fmt.Sprintf("head -c %d /dev/urandom > /%s", size, name))
}

// stepIn returns a step that has the mount id at /c.
func stepIn(id, name, commands string) string {
	return namedStep(name, "--mount=type=cache,target=/c,id="+id, commands)
}

const listMount = "echo saw files: $(ls /c)"

func requireRan(t *testing.T, build harness.Build, steps ...string) {
	t.Helper()
	require.ElementsMatch(t, steps, linesAfter("ran", build), build.Progress)
}

// requireListed checks what listMount printed.
func requireListed(t *testing.T, build harness.Build, files ...string) {
	t.Helper()
	require.Equal(t, []string{strings.Join(append([]string{"files:"}, files...), " ")}, linesAfter("saw", build), build.Progress)
}

// tryAfresh empties the builder, and then runs a job on it.
func (m team) tryAfresh(j testJob, flags ...string) (harness.Build, error) {
	m.Helper()
	pruneAll(m.T, m.builder)
	return j.runOn(m.builder, flags...)
}

func (m team) afresh(j testJob, flags ...string) harness.Build {
	m.Helper()
	return must(m.tryAfresh(j, flags...))(m.T)
}

// hitsAmong returns the targets of the jobs for which the cache has every step. The jobs must have no step in common.
func (m team) hitsAmong(jobs ...testJob) (targets []string) {
	m.Helper()
	pruneAll(m.T, m.builder)
	for _, j := range jobs {
		if len(linesAfter("ran", must(j.runOn(m.builder, m.cache.importFlags()...))(m.T))) == 0 {
			targets = append(targets, j.target)
		}
	}
	return targets
}

// testRounds returns how often a test repeats its work. LAZYLAYER_TEST_ROUNDS raises the number.
func testRounds(t *testing.T, least int) int {
	text := os.Getenv("LAZYLAYER_TEST_ROUNDS")
	if text == "" {
		return least
	}
	return max(least, must(strconv.Atoi(text))(t))
}

// Some servers take seconds to start, so one serves all the scenarios. They run in turn, since some count the traffic.
func TestEveryBackendServesATeam(t *testing.T) {
	t.Parallel()
	scenarios := map[string]func(team){
		"jobs":     testJobsKeepEachOthersHits,
		"branches": testABranchLeavesMainsOtherJobs,
		"races":    testRacingExportsAllSurvive,
		"failure":  testAFailedBuildSavesItsWork,
		"rebase":   testARebasedBranchFindsWhatMainFetched,
		"profiles": testProfilesOutliveABuilderThatIsNotLazy,
	}
	for kind, b := range backends {
		if !b.isLazy {
			continue
		}
		if kind == "gha" {
			b.start = startGitHubForATeam
		}
		t.Run(kind, func(t *testing.T) {
			s := newScene(t)
			from, cache := s.pushSmallBase(), b.start(s)
			for _, name := range slices.Sorted(maps.Keys(scenarios)) {
				t.Run(name, func(t *testing.T) {
					scenarios[name](team{&scene{t, s.registry, s.link, s.address}, from, cache.named(name), start(t, patient)})
				})
			}
		})
	}
}

// The scenarios together upload more in a minute than GitHub allows.
func startGitHubForATeam(s *scene) testCache {
	g := s.startGitHub()
	g.ChangeRules(func(rules *harness.GitHubRules) { rules.Window = time.Second })
	return g.cache(harness.GitHubMain)
}

func testJobsKeepEachOthersHits(m team) {
	const size = 4_000_000
	steps := "COPY file /\nARG VALUE\n"
	first := testJob{target: "app", dockerfile: m.stage("app", steps, namedStep("app", "", `head -c $VALUE /dev/urandom > /data`)) +
		m.stage("tool", steps, stampStep("tool"))}
	first = first.withFiles(m.T, map[string]string{"file": "first"}).with("--opt", "build-arg:VALUE=1")
	byText, byTarget := first, first
	byText.dockerfile = m.stage("app", steps, stampStep("text"))
	byTarget.target = "tool"
	large := first.with("--opt", fmt.Sprint("build-arg:VALUE=", size))
	byContext := first.withFiles(m.T, map[string]string{"file": "second"})

	m.afresh(large, m.cache.flags(withMounts)...)
	m.link.TakeTraffic()
	for i, j := range []testJob{first, byText, byTarget, byContext} {
		flags := m.cache.flags(withMounts)
		if i%2 == 1 {
			flags = m.cache.exportFlags(withMounts)
		}
		m.afresh(j, flags...)
		traffic := m.link.TakeTraffic()
		require.Less(m, max(traffic.BytesDown, traffic.BytesUp), int64(size), "another job's layer must stay where it is")
	}

	const read = "RUN test -s /stamp && echo read\n"
	pruneAll(m.T, m.builder)
	for _, j := range []testJob{large, first, byText, byTarget, byContext} {
		build := must(j.then(read).runOn(m.builder, m.cache.importFlags()...))(m.T)
		requireRan(m.T, build)
		requireLazyHit(m.T, build, "read")
	}
	stock := m.stock()
	for _, j := range []testJob{first, byTarget} {
		build := must(j.then(read).runOn(stock, m.cache.importFlags()...))(m.T)
		requireRan(m.T, build)
		require.True(m, build.Printed("read"), build.Progress)
	}

	m.afresh(byTarget, m.cache.flags(withMounts+",merge=false")...)
	require.Equal(m, []string{"tool"}, m.hitsAmong(first, byTarget))
}

func TestMergeFalseDropsTheMountsOfOtherJobs(t *testing.T) {
	m := newTeam(t)
	leaky, clean := m.job("leaky", stepIn("leaky", "leaky", "touch /c/secret")), m.job("clean", stepIn("clean", "clean", "touch /c/file"))
	m.afresh(leaky, m.cache.flags(withMounts)...)
	m.afresh(clean, m.cache.exportFlags(withMounts)...)
	require.ElementsMatch(t, []string{"leaky", "clean"}, m.storedIDs("cache"))
	m.afresh(clean, m.cache.flags(withMounts+",merge=false")...)
	require.Equal(t, []string{"clean"}, m.storedIDs("cache"))
}

func TestStocksCacheStaysUntilAnExportHasAHitFromIt(t *testing.T) {
	m := newTeam(t)
	stocks, ours := m.job("stocks", stampStep("stocks")), m.job("ours", stampStep("ours"))
	must(stocks.runOn(m.stock(), m.cache.flags(usersFlags)...))(t)
	m.afresh(ours, m.cache.flags(chunked)...)
	requireRan(t, m.afresh(stocks, m.cache.flags(chunked)...))
	m.requireChunked(m.cacheLayers())
	require.Equal(t, []string{"stocks", "ours"}, m.hitsAmong(stocks, ours))
}

// The client gets one manifest for all of a build's exports.
func TestALocalCacheGetsItsOwnManifestBesideOtherExports(t *testing.T) {
	m := newTeam(t)
	registry, local, other := m.cache, backends["local"].start(m.scene), backends["local"].start(m.scene)
	first, second := m.job("a", stampStep("a")), m.job("b", stampStep("b"))
	m.cache = local
	m.afresh(first, local.flags(chunked)...)
	m.afresh(second, slices.Concat(local.flags(chunked), registry.flags(chunked))...)
	require.Equal(t, []string{"a", "b"}, m.hitsAmong(first, second))
	m.afresh(second, slices.Concat(local.flags(chunked), other.flags(chunked))...)
	for _, m.cache = range []testCache{local, other} {
		require.Equal(t, []string{"b"}, m.hitsAmong(second))
	}
}

// ownAndMain returns the flags of a branch, which imports its own cache and then main's, and exports to its own.
func ownAndMain(own, main testCache) []string {
	return slices.Concat(own.flags(withMounts), main.importFlags())
}

// sibling returns a cache whose name continues that of c, which must come from named.
func (c testCache) sibling(suffix string) testCache {
	return testCache{from: c.from + suffix, to: c.to + suffix}
}

func testABranchLeavesMainsOtherJobs(m team) {
	main := m.cache.sibling("-main")
	app, other := m.job("app", stampStep("app")), m.job("other", stepIn("other", "other", listMount+"; touch /c/file"))
	m.afresh(other, main.flags(withMounts)...)
	m.afresh(app, main.flags(withMounts)...)
	requireRan(m.T, m.afresh(app, ownAndMain(m.cache, main)...))

	require.Equal(m, []string{"app"}, m.hitsAmong(app))
	build := must(other.runOn(m.builder, m.cache.importFlags()...))(m.T)
	requireRan(m.T, build, "other")
	requireListed(m.T, build)
}

func TestBadRulesForASharedCacheFailAtOnce(t *testing.T) {
	m := newTeam(t)
	for _, attribute := range []string{"merge=maybe", "on-failure=maybe", "max-age=soon", "max-age=14", "max-age=-1h", "max-size=large"} {
		build, err := m.job("app", stampStep("app")).runOn(m.builder, m.cache.flags(chunked+","+attribute)...)
		name, _, _ := strings.Cut(attribute, "=")
		requireFailure(t, build, err, name)
		requireRan(t, build)
	}
}

type storedJob struct {
	Name          string
	Builds        int
	Size, OwnSize int64
	Used          time.Time
	Failed        bool
}

func (s *scene) storedJobs() []storedJob {
	return reported[struct{ Jobs []storedJob }](s.T, "inspect", s.ref("cache")).Jobs
}

// buildsKept returns the number of builds of the cache's only job.
func (s *scene) buildsKept() int {
	s.Helper()
	jobs := s.storedJobs()
	require.Len(s, jobs, 1)
	return jobs[0].Builds
}

func TestABuildReplacesTheOneBeforeAnEdit(t *testing.T) {
	m := newTeam(t)
	app := m.job("app", "COPY deps /\n", stampStep("install"), "COPY src /\n", stampStep("test"))
	before := app.withFiles(t, map[string]string{"deps": "a", "src": "before"})
	after := app.withFiles(t, map[string]string{"deps": "a", "src": "after"})
	m.afresh(before, m.cache.flags(chunked)...)
	requireRan(t, m.afresh(after, m.cache.flags(chunked)...), "test")
	requireRan(t, m.afresh(after, m.cache.importFlags()...))
	requireRan(t, m.afresh(before, m.cache.importFlags()...), "test")
	require.Equal(t, 1, m.buildsKept())
}

func TestAJobKeepsItsLastSixteenBuilds(t *testing.T) {
	m := newTeam(t)
	version := func(n int) testJob {
		return m.job("app", "ARG VERSION\n", stampStep("app")).with("--opt", fmt.Sprint("build-arg:VERSION=", n))
	}
	for n := range 17 {
		must(version(n).runOn(m.builder, m.cache.exportFlags(chunked)...))(t)
	}
	requireRan(t, m.afresh(version(0), m.cache.importFlags()...), "app")
	requireRan(t, m.afresh(version(1), m.cache.importFlags()...))
	require.Equal(t, 16, m.buildsKept())
}

func TestMaxAgeDropsOtherBuildsThatWereNotUsed(t *testing.T) {
	m := newTeam(t)
	old, recent := m.job("old", stampStep("old")), m.job("recent", stampStep("recent"))
	m.afresh(old, m.cache.flags(chunked)...)
	m.afresh(recent, m.cache.flags(chunked+",max-age=14d")...)
	require.Equal(t, []string{"old", "recent"}, m.hitsAmong(old, recent))
	time.Sleep(2 * time.Second)
	m.afresh(recent, m.cache.flags(chunked+",max-age=1s")...)
	require.Equal(t, []string{"recent"}, m.hitsAmong(old, recent))
}

// useInTurn exports two jobs, and then the first again. That leaves the second as the least recently used.
func (m team) useInTurn(first, second testJob) {
	m.Helper()
	for _, j := range []testJob{first, second, first} {
		m.afresh(j, m.cache.flags(chunked)...)
	}
}

func TestMaxSizeDropsOtherBuildsLeastRecentlyUsedFirst(t *testing.T) {
	m := newTeam(t)
	const size = 1 << 20
	a, b, c := m.job("a", sizedStep("a", size)), m.job("b", sizedStep("b", size)), m.job("c", sizedStep("c", size))
	m.useInTurn(a, b)
	roomForTwo := sizeOf(m.cacheLayers()) + size/2
	m.afresh(c, m.cache.flags(fmt.Sprintf("%s,max-size=%dKiB", chunked, roomForTwo>>10))...)
	require.Equal(t, []string{"a", "c"}, m.hitsAmong(a, b, c))
	m.afresh(c, m.cache.flags(chunked+",max-size=1MiB")...)
	require.Equal(t, []string{"c"}, m.hitsAmong(a, c), "the exporting build stays, even if it is too large")
}

func TestARegistryThatLimitsReferencesLosesTheLeastRecentlyUsedJob(t *testing.T) {
	m := newTeam(t)
	a, b, c := m.job("a", stampStep("a")), m.job("b", stampStep("b")), m.job("c", stampStep("c"))
	m.useInTurn(a, b)
	front := m.registryWithReferenceLimit(len(m.cacheLayers()) + 1)
	m.afresh(c, harness.CacheFlags(front+"/cache", chunked)...)
	require.Equal(t, []string{"a", "c"}, m.hitsAmong(a, b, c))
}

// importTimeOf returns how long a build took to import its cache, as the progress shows it.
func importTimeOf(t *testing.T, build harness.Build) string {
	t.Helper()
	vertex := regexp.MustCompile(`(?m)^(#\d+) importing cache manifest`).FindStringSubmatch(build.Progress)
	require.NotNil(t, vertex, build.Progress)
	return regexp.MustCompile(`(?m)^` + vertex[1] + ` (DONE|ERROR).*$`).FindString(build.Progress)[len(vertex[1])+1:]
}

func TestASharedCacheStaysFlatCommitAfterCommit(t *testing.T) {
	m := newTeam(t)
	const size = 200_000 // one commit that stays in the cache is more than the tolerance
	dockerfile := m.stage("deps", "COPY deps /\n", stampStep("install")) +
		"FROM deps AS lint\nCOPY src /\n" + sizedStep("lint", size) +
		"FROM deps AS test\nCOPY src /\n" + sizedStep("test", size) +
		"FROM deps AS compile\nCOPY src /\n" + stepIn("objects", "compile", "cp /src /c/last; test -e /c/all || seq 9999 > /c/all") +
		"FROM deps AS generate\nCOPY src /\n" + namedStep("generate", "", "echo the same > /out") +
		m.stage("image", "COPY --from=generate /out /\n", stampStep("image"))
	commits := testRounds(t, 4)
	var third, now map[string]int64
	for commit := 1; commit <= commits; commit++ {
		files := checkout(t, time.Now(), map[string]string{"deps": "a", "src": fmt.Sprint("commit ", commit)})
		var build harness.Build
		for target, step := range map[string]string{"lint": "lint", "test": "test", "compile": "compile", "image": "generate"} {
			build = m.afresh(testJob{target, dockerfile, files}, m.cache.flags(withMounts)...)
			if commit > 1 {
				requireRan(t, build, step)
			}
		}
		manifest := must(m.registry.Manifest("cache", "latest"))(t)
		now = map[string]int64{
			"blobs": sizeOf(manifest.Layers), "manifest": int64(len(must(json.Marshal(manifest))(t))), "config": manifest.Config.Size,
		}
		if commit == 3 {
			third = now
		}
		if commit == 3 || commit%25 == 0 || commit == commits {
			t.Logf("commit %d: bytes %v, import %s, last build %v", commit, now, importTimeOf(t, build), build.Wall)
		}
	}
	for part, size := range third {
		require.InEpsilon(t, size, now[part], 0.1, part)
	}
}

func TestAMissIsExplainedAgainstTheSameJobsLastBuild(t *testing.T) {
	m := newTeam(t)
	dockerfile := m.stage("a", "COPY src /a\n", stampStep("a")) + m.stage("b", "COPY src /b\n", stampStep("b"))
	files := map[string]string{"src/main.c": "main", "src/a.c": "a"}
	a := testJob{target: "a", dockerfile: dockerfile}
	b := testJob{target: "b", dockerfile: dockerfile}.withFiles(t, map[string]string{"src/main.c": "other", "src/b.c": "b"})
	m.afresh(a.withFiles(t, files), m.cache.flags(chunked)...)
	m.afresh(b, m.cache.flags(chunked)...)
	files["src/a.c"] = "edited"
	build := must(a.withFiles(t, files).runOn(m.ours(), m.cache.importFlags()...))(t)
	require.Equal(t, map[string]string{"a 2": `files that it copies have changed: "src/a.c" (content)`}, causesIn(build), build.Progress)
}

func TestInspectShowsEachJobsShareAndLastUse(t *testing.T) {
	m := newTeam(t)
	began := time.Now().Truncate(time.Second)
	m.useInTurn(m.job("large", sizedStep("large", 1_000_000)), m.job("small", sizedStep("small", 300_000)))
	jobs := m.storedJobs()
	require.Len(t, jobs, 2)
	shared := sizeOf(m.cacheLayers()) - 1_300_000
	for i, want := range []storedJob{{Name: "large", OwnSize: 1_000_000}, {Name: "small", OwnSize: 300_000}} {
		require.Contains(t, jobs[i].Name, want.Name)
		require.Equal(t, 1, jobs[i].Builds)
		require.InDelta(t, want.OwnSize, jobs[i].OwnSize, 20_000)
		require.InDelta(t, want.OwnSize+shared, jobs[i].Size, 20_000)
		require.WithinRange(t, jobs[i].Used, began, time.Now())
	}
	require.NotContains(t, printed(t, "inspect", "--json", m.ref("cache")), `"failed"`)
	require.Regexp(t, `(?m)^JOB .*\n.*large.*\n.*small`, printed(t, "inspect", m.ref("cache")))

	build, err := m.tryAfresh(m.job("broken", stampStep("broken"), failingStep), m.cache.flags(chunked)...)
	requireFailure(t, build, err, ownError)
	latest := m.storedJobs()[0]
	require.Contains(t, latest.Name, "broken")
	require.True(t, latest.Failed)
}
