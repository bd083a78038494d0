package integration

// These tests check what a build that fails or is cancelled leaves in its cache.

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const ownError, failingStep = "exit code: 1", "RUN exit 1\n"

func testAFailedBuildSavesItsWork(m team) {
	app := m.job("app",
		"COPY deps /\n", stampStep("install"),
		"COPY src /\n", stepIn("work", "compile", "touch /c/compiled-$(cat /src)"),
		"COPY verdict /\n", stepIn("work", "test", listMount+"; touch /c/tested-$(cat /src); grep -q pass /verdict"))
	at := func(src, verdict string) testJob {
		return app.withFiles(m.T, map[string]string{"deps": "a", "src": src, "verdict": verdict})
	}
	m.afresh(at("1", "pass"), m.cache.flags(withMounts)...)
	build, err := m.tryAfresh(at("2", "fail").with(pushTo(m.ref("app"))...), m.cache.flags(withMounts)...)
	requireFailure(m.T, build, err, ownError)
	requireRan(m.T, build, "compile", "test")
	_, err = m.registry.Manifest("app", "latest")
	require.ErrorContains(m, err, "404")
	requireRan(m.T, m.afresh(at("1", "pass"), m.cache.importFlags()...))

	// Only the client can update the index of a type=local cache, and it does not do so after a failure.
	if m.cache.isLocal() {
		return
	}
	fix := m.afresh(at("2", "pass"), m.cache.importFlags()...)
	requireRan(m.T, fix, "test")
	requireListed(m.T, fix, "compiled-1", "compiled-2", "tested-1", "tested-2")
}

func TestAFailedBuildKeepsOtherJobsAndNotTheMountOfAKilledStep(t *testing.T) {
	m := newTeam(t)
	earlier := m.job("earlier", stepIn("work", "earlier", "touch /c/whole"))
	m.afresh(earlier, m.cache.flags(withMounts)...)
	await, _ := stepBarrier(t, 2)
	killed := m.job("killed", stampStep("before-the-kill"))
	cancelled := m.job("cancelled", stampStep("before-the-cancel"))
	beside := cancelled.then(stepIn("work", "waiting", "touch /c/half; "+await+"; sleep 600") + "COPY --from=failing /stamp /\n")
	beside.dockerfile = m.stage("failing", "RUN "+await+"; exit 1\n") + beside.dockerfile
	for _, c := range []struct {
		finished, failing testJob
		want              string
	}{
		{killed, killed.then(stepIn("work", "killed", `touch /c/half; sh -c 'kill -9 $$'; true`)), "exit code: 137"},
		{cancelled, beside, ownError},
	} {
		build, err := m.tryAfresh(c.failing, m.cache.flags(withMounts)...)
		requireFailure(t, build, err, c.want)
		fix := m.afresh(c.finished.then(stepIn("work", "fix", listMount)), m.cache.importFlags()...)
		requireRan(t, fix, "fix")
		requireListed(t, fix, "whole")
	}
	require.Equal(t, []string{"earlier"}, m.hitsAmong(earlier))
}

// requireNoCache checks that the builder ends its work without exporting a cache.
func (m team) requireNoCache() {
	m.Helper()
	pruneAll(m.T, m.builder) // this waits until no build holds a layer
	require.NoError(m, m.builder.Stop())
	for _, request := range m.link.TakeTraffic().Requests {
		require.False(m, request.Method == http.MethodPut && strings.HasSuffix(request.URI, "/manifests/latest"), request.URI)
	}
}

func TestACancelledBuildExportsNothing(t *testing.T) {
	m := newTeam(t)
	client := make(chan *os.Process, 1)
	interrupt := midStep(t, func() { _ = (<-client).Signal(os.Interrupt) })
	dockerfile := m.stage("app", stepIn("work", "first", "touch /c/file"), "RUN "+interrupt+"; sleep 600\n")
	command := m.builder.Buildctl(append(must(harness.BuildArguments(t.TempDir(), dockerfile))(t), m.cache.flags(withMounts)...)...)
	var progress strings.Builder
	command.Stderr = &progress
	require.NoError(t, command.Start())
	client <- command.Process
	err := command.Wait()
	build := harness.Build{Progress: progress.String()}
	requireFailure(t, build, err, "canceled")
	requireRan(t, build, "first")
	m.requireNoCache()
}

func TestOnFailureFalseExportsNothing(t *testing.T) {
	m := newTeam(t)
	app := m.job("app", stepIn("work", "first", "touch /c/file"), failingStep)
	build, err := m.tryAfresh(app, m.cache.flags(withMounts+",on-failure=false")...)
	requireFailure(t, build, err, ownError)
	m.requireNoCache()
}

func TestAFailedBuildWithModeMinLeavesOutAStageThatIsOnlyCopiedFrom(t *testing.T) {
	m := newTeam(t)
	private := m.job("private", stampStep("private"))
	app := m.job("app", stampStep("first"), "COPY --from=private /stamp /copied\n", stampStep("second"))
	failing := app.then(failingStep)
	app.dockerfile, failing.dockerfile = private.dockerfile+app.dockerfile, private.dockerfile+failing.dockerfile
	build, err := m.tryAfresh(failing, "--export-cache", m.cache.to+",mode=min,"+chunked)
	requireFailure(t, build, err, ownError)
	require.Equal(t, []string{"app"}, m.hitsAmong(app))
	require.Empty(t, m.hitsAmong(private))
}

func TestABuildThatFailsUnderBuildxSavesItsWork(t *testing.T) {
	m := newTeam(t)
	app := m.job("app", stampStep("first"))
	failing := app.then(stepIn("work", "failing", "touch /c/file; exit 1"))
	dir := contextDir(checkout(t, time.Now(), map[string]string{"Dockerfile": failing.dockerfile}))
	output, err := currentBuildx(t, m.builder.Address).Command(
		"build", "--progress=plain", "--cache-to", m.cache.to+",mode=max,"+withMounts, dir).CombinedOutput()
	require.Error(t, err)
	require.Regexp(t, `(?m)^ERROR: .*`+ownError+`$`, string(output))
	fix := m.afresh(app.then(stepIn("work", "fix", listMount)), m.cache.importFlags()...)
	requireRan(t, fix, "fix")
	requireListed(t, fix, "file")
}

func TestAFailedBuildKeepsTheStoredCopyOfAMountThatItCannotSave(t *testing.T) {
	const size = 1_000_000
	fill := func(id, file string) string {
		return stepIn(id, file, fmt.Sprintf("head -c %d /dev/urandom > /c/%s", size, file))
	}
	for name, exportOf := range map[string]func(team) []string{
		"no room": func(m team) []string { return m.cache.exportFlags(withMounts + ",cache-mounts-max-size=2500000") },
		"not uploaded": func(m team) []string {
			isPack := func(r *http.Request) bool { return r.ContentLength >= size }
			return harness.ExportFlags(m.faultyFront(onlyWhile(isPack, answerWith(http.StatusForbidden)))+"/cache", withMounts)
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := newTeam(t)
			app := m.job("app", fill("other", "other"), fill("work", "stored"))
			m.afresh(app, m.cache.flags(withMounts)...)
			build, err := m.tryAfresh(app.then(fill("work", "added")+failingStep), append(m.cache.importFlags(), exportOf(m)...)...)
			requireFailure(t, build, err, ownError)
			for id, file := range map[string]string{"work": "stored", "other": "other"} {
				fix := m.afresh(app.then(stepIn(id, "fix", listMount)), m.cache.importFlags()...)
				requireRan(t, fix, "fix")
				requireListed(t, fix, file)
			}
			// The stored copy lacks what the failed build's step wrote, so that step must run again.
			requireRan(t, m.afresh(app.then(fill("work", "added")+stepIn("work", "read", "test -e /c/added")), m.cache.importFlags()...), "added", "read")
		})
	}
}
