package integration

import (
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// pullRequest lists the scopes in the token of a pull request's job.
var pullRequest = []harness.GitHubScope{
	{Scope: "refs/pull/1/merge", Permission: harness.GitHubRead | harness.GitHubWrite},
	{Scope: harness.GitHubMain.Scope, Permission: harness.GitHubRead},
}

func (g gitHub) keysIn(scope string) (keys []string) {
	for _, entry := range g.Entries() {
		if entry.Scope == scope && entry.IsCommitted {
			keys = append(keys, entry.Key)
		}
	}
	return keys
}

func (g gitHub) throttle() {
	g.ChangeRules(func(rules *harness.GitHubRules) { rules.Uploads, rules.Downloads, rules.Window = 3, 3, time.Second })
	g.UseUpLimits()
}

// Stock BuildKit's client works with the real service, so running it here validates the emulator.
func TestStockWorksOnTheStandInForGitHub(t *testing.T) {
	s := newScene(t)
	g := s.startGitHub()
	g.throttle()
	stamp := stampOf(t, s.buildAndStop(s.stock(), s.dockerfile(""), g.cache(harness.GitHubMain).flags(usersFlags)...))
	require.Positive(t, g.TakeCalls().Throttled)
	g.ChangeRules(func(rules *harness.GitHubRules) { *rules = harness.RealGitHubRules })

	require.True(t, s.buildAndStop(s.stock(), s.dockerfile(printStamp), g.cache(pullRequest...).flags(usersFlags)...).Printed(stamp))
	require.Len(t, g.keysIn(pullRequest[0].Scope), 2, "its own layer and its manifest")

	g.cache().loseLargest()
	require.NotEqual(t, stamp, stampOf(t, s.buildAndStop(s.stock(), s.dockerfile(printStamp), g.cache(harness.GitHubMain).importFlags()...)))
}

func TestGitHubScopesAreStocks(t *testing.T) {
	s := newScene(t)
	g := s.startGitHub()
	main, branch := g.cache(harness.GitHubMain), g.cache(pullRequest...)
	stamp := stampOf(t, s.buildAndStop(s.ours(), s.dockerfile(""), main.flags(chunked)...))
	ofMain := g.keysIn(harness.GitHubMain.Scope)

	build := s.buildAndStop(s.ours(), s.dockerfile(printStamp+laterStamp), branch.flags(chunked)...)
	requireLazyHit(t, build, stamp)
	require.Equal(t, ofMain, g.keysIn(harness.GitHubMain.Scope))
	require.Less(t, slices.MaxFunc(g.Entries()[len(ofMain):], func(a, b harness.GitHubEntry) int { return int(a.Size - b.Size) }).Size, int64(20_000), "main's layers are not sent again")

	later, next := laterStampOf(build), s.dockerfile(printStamp+laterStamp+`RUN echo "later $(cat /later)"`)
	requireLazyHit(t, s.buildAndStop(s.ours(), next, branch.importFlags()...), later)
	require.True(t, s.buildAndStop(s.stock(), next, branch.importFlags()...).Printed(later))
	require.False(t, s.buildAndStop(s.ours(), next, main.importFlags()...).Printed(later), "main must not see a branch's steps")

	_, executed := s.buildAndStop(s.ours(), s.dockerfile(""), "--import-cache", main.from+",scope=other").Runs()
	require.Equal(t, 2, executed)
}

func TestGitHubsURLsAreKeptAndRenewed(t *testing.T) {
	s := newScene(t)
	g := s.startGitHub()
	cache := g.cache(harness.GitHubMain)
	root := rootOf(t, s.buildAndStop(s.ours(), s.dockerfile(describeRoot), cache.flags(chunked)...))

	g.TakeCalls()
	requireLazyHit(t, s.buildAndStop(s.ours(), s.dockerfile(readAll("")), "--import-cache", cache.from, "--export-cache", cache.to+",scope=second,mode=max,"+chunked), root)
	calls := g.TakeCalls()
	require.LessOrEqual(t, calls.Downloads, 5+1+2, "each layer once, the new one, and the manifest for the import and the export")
	require.LessOrEqual(t, calls.Uploads, 2)

	var expired atomic.Int32
	g = g.through(s, noFault, tamper(func(w http.ResponseWriter, _ *http.Request, status int, body []byte) {
		if status == http.StatusForbidden {
			expired.Add(1)
		}
		w.WriteHeader(status)
		_, _ = w.Write(body)
	}))
	g.ChangeRules(func(rules *harness.GitHubRules) { rules.URLLifetime = 4 * time.Second })
	daemon := s.withDebugLog(harness.DaemonOptions{})
	requireLazyHit(t, s.build(daemon, readAll("sleep 5;"), g.cache(harness.GitHubMain).importFlags()...), root)
	require.Positive(t, expired.Load())
	require.NotContains(t, daemon.Log(), "Forbidden")
}

func TestGitHubsLimitsAreWaitedOut(t *testing.T) {
	s := newScene(t)
	g := s.startGitHub()
	cache, dockerfile := g.cache(harness.GitHubMain), s.smallDockerfile("")
	for i := range 6 {
		dockerfile += fmt.Sprintf("RUN echo %d > /%[1]d\n", i)
	}
	g.throttle()
	stamp := stampOf(t, s.buildAndStop(s.ours(), dockerfile+changedStep(0), cache.flags(chunked)...))
	calls := g.TakeCalls()
	require.Positive(t, calls.Throttled)
	require.Len(t, g.Entries(), calls.Uploads, "no entry is begun twice")
	g.throttle()
	requireLazyHit(t, s.buildAndStop(start(t, withRealPatience(harness.DaemonOptions{})), dockerfile+changedStep(1), cache.importFlags()...), stamp)
	require.Positive(t, g.TakeCalls().Throttled)

	// Once a response asks for a pause, the daemon makes no further calls. The timeout attribute limits the wait.
	g.ChangeRules(func(rules *harness.GitHubRules) { *rules = harness.RealGitHubRules; rules.Uploads = 0 })
	build, err := s.ours().Build(dockerfile+changedStep(2)+changedStep(3)+"RUN touch /new", cache.flags(chunked+",timeout=5s")...)
	requireFailure(t, build, err, "429 Too Many Requests", "rate limit exceeded")
	require.LessOrEqual(t, g.TakeCalls().Throttled, 3)
}

func TestGitHubEvictsDuringABuild(t *testing.T) {
	s := newScene(t)
	g := s.startGitHub()
	cache := g.cache(harness.GitHubMain)
	stamp := stampOf(t, s.buildAndStop(s.ours(), s.dockerfile(""), cache.flags(chunked)...))

	// The step's new layer fills the cache, which evicts lower layers that the build has not read yet.
	g.ChangeRules(func(rules *harness.GitHubRules) { rules.Capacity = 32_000_000 })
	big := g.largest()
	awaitEviction := midStep(t, func() {
		assert.Eventually(t, func() bool { return g.largest().Key != big.Key }, 2*time.Minute, 10*time.Millisecond)
	})
	daemon := s.ours()
	const grow = "RUN head -c 12000000 /dev/urandom > /more\n"
	build, err := daemon.Build(s.dockerfile(grow+"RUN "+awaitEviction+"; "+carelessRead), cache.flags(chunked)...)
	requireFailure(t, build, err, retryText, "evicted")

	g.ChangeRules(func(rules *harness.GitHubRules) { *rules = harness.RealGitHubRules })
	rebuilt := stampOf(t, s.buildAndStop(daemon, s.dockerfile(printStamp), cache.flags(chunked)...))
	require.NotEqual(t, stamp, rebuilt)
	requireLazyHit(t, s.buildAndStop(s.ours(), s.dockerfile(changedStep(0)), cache.importFlags()...), rebuilt)
}

func TestAnExportLeavesOutWhatIsEvictedBeforeItHasCopiedIt(t *testing.T) {
	s := newScene(t)
	from, to := s.startGitHub(), s.startAzblob()
	side := "FROM " + s.ref("base") + " AS side\nRUN head -c 100000 /dev/urandom > /side\n"
	dockerfile := side + s.dockerfile("RUN --mount=from=side,target=/s true")
	s.buildAndStop(s.ours(), dockerfile, from.cache(harness.GitHubMain).flags(chunked)...)

	// Evict the blob at the first range request that is not a probe, because that request comes from the export.
	evict, big := sync.OnceFunc(from.cache().loseLargest), from.largest()
	from = from.through(s, noFault, func(w http.ResponseWriter, r *http.Request, storage http.Handler) {
		if first, last, _ := wanted(r); path.Base(r.URL.Path) == big.Blob && (first != last || first == 0) {
			evict()
		}
		storage.ServeHTTP(w, r)
	})
	build := s.buildAndStop(s.ours(), dockerfile, "--import-cache", from.cache(harness.GitHubMain).from, "--export-cache", to.Attributes()+",mode=max,"+chunked)
	require.Contains(t, build.Progress, "lazylayer: the cache is exported without the steps that need layer "+strings.TrimPrefix(big.Key, "buildkit-blob-1-"))
	cached, executed := s.buildAndStop(s.stock(), side+"RUN true\n", to.cache().importFlags()...).Runs()
	require.Equal(t, [2]int{1, 1}, [2]int{cached, executed})
}

func TestAnEntryThatACancelledJobHasBegunIsPassedOver(t *testing.T) {
	s := newScene(t)
	g := s.startGitHub()
	cache, daemon := g.cache(harness.GitHubMain), s.ours()
	stamp := stampOf(t, s.build(daemon, "", cache.flags(chunked)...))
	begun := g.Entries()
	for i := range begun {
		begun[i].IsCommitted = false
	}
	g.SetEntries(begun)
	s.buildAndStop(daemon, s.dockerfile(""), cache.flags(chunked)...)
	requireLazyHit(t, s.buildAndStop(s.ours(), s.dockerfile(printStamp), cache.importFlags()...), stamp)
	require.True(t, s.buildAndStop(s.stock(), s.dockerfile(printStamp), cache.flags(usersFlags)...).Printed(stamp))
}

func TestAfterARestartALayerFromGitHubIsAMissUnlessItIsImportedAgain(t *testing.T) {
	s := newScene(t)
	cache := s.startGitHub().cache(harness.GitHubMain)
	stamp := stampOf(t, s.buildAndStop(s.ours(), s.smallDockerfile(changedStep(0)), cache.flags(chunked)...))
	daemon := start(t, patient)
	requireLazyHit(t, must(daemon.Build(s.smallDockerfile(changedStep(1)), cache.importFlags()...))(t), stamp)
	daemon = restarted(t, daemon, patient)
	require.NotEqual(t, stamp, stampOf(t, must(daemon.Build(s.smallDockerfile(changedStep(2))))(t)))
	_, _, status := finish(t, exec.Command("grep", "-rqF", "--devices=skip", cache.from[len(cache.from)-40:], daemon.StateDir+"/lazylayer-v1/sources-v1"))
	require.Equal(t, 1, status, "the token must not be saved")
}

func TestCallsToGitHubOutlastFaults(t *testing.T) {
	s := newScene(t)
	// Each call fails once, either before or after it reaches the service.
	var seen sync.Map
	lostAnswer := tamper(func(w http.ResponseWriter, r *http.Request, _ int, _ []byte) { reset(w, r, nil) })
	g := s.startGitHub().through(s, onlyWhile(func(r *http.Request) bool {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(strings.NewReader(string(body)))
		_, again := seen.LoadOrStore(r.URL.Path+string(body), true)
		isDetour := regexp.MustCompile(`#([A-Z0-9]{26}|[2-9])"`).Match(body)
		return !again && !isDetour
	}, inTurn(slowDown, lostAnswer, reset, lostAnswer, lostAnswer)), noFault)
	cache := g.cache(harness.GitHubMain)
	daemon := s.withDebugLog(withRealPatience(harness.DaemonOptions{}))
	stamp := stampOf(t, s.buildAndStop(daemon, s.smallDockerfile(changedStep(0)), cache.flags(chunked)...))
	seen.Clear()
	requireLazyHit(t, s.buildAndStop(start(t, withRealPatience(harness.DaemonOptions{})), s.smallDockerfile(changedStep(1)), cache.importFlags()...), stamp)
}

func TestADaemonThatRequiresSignaturesTakesNoManifestWithoutOne(t *testing.T) {
	s := newScene(t)
	g := s.startGitHub()
	cache := g.cache(harness.GitHubMain)
	s.buildAndStop(s.ours(), s.smallDockerfile(""), cache.flags(chunked)...)
	entries := g.Entries()
	for i := range entries {
		entries[i].Key = strings.Replace(entries[i].Key, "#", "-sig#", 1)
	}
	g.SetEntries(entries)
	build := s.buildAndStop(start(t, harness.DaemonOptions{Config: "[cache.gha.verify]\nrequired = true"}), s.smallDockerfile(""), cache.importFlags()...)
	_, executed := build.Runs()
	require.Equal(t, 2, executed)
	require.Contains(t, build.Progress, "it has no signature, and the daemon requires one")
}
