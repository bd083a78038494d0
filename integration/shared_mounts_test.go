package integration

// These tests check that a hit finds what it put in its mount, and that what a build did not use is passed on.

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// offlineJob fetches each word of deps into a mount. Its last step fails unless they are all there.
func (m team) offlineJob(deps, src string) testJob {
	return m.job("app",
		"COPY deps /\n", stepIn("modules", "fetch", "for name in $(cat /deps); do echo $name > /c/$name; done"),
		"COPY src /\n", stepIn("modules", "build", "for name in $(cat /deps); do grep $name /c/$name; done"),
	).withFiles(m.T, map[string]string{"deps": deps, "src": src})
}

func testARebasedBranchFindsWhatMainFetched(m team) {
	main := m.cache.sibling("-main")
	m.afresh(m.offlineJob("old", "main"), main.flags(withMounts)...)
	requireRan(m.T, m.afresh(m.offlineJob("old", "branch"), ownAndMain(m.cache, main)...), "build")
	requireRan(m.T, m.afresh(m.offlineJob("old added", "main"), main.flags(withMounts)...), "fetch", "build")
	requireRan(m.T, m.afresh(m.offlineJob("old added", "branch"), ownAndMain(m.cache, main)...), "build")
	// The branch's own cache now has both the step and its files.
	requireRan(m.T, m.afresh(m.offlineJob("old added", "next"), m.cache.importFlags()...), "build")
}

func TestTurningMountsOnRunsTheFetchStepOnceMore(t *testing.T) {
	m := newTeam(t)
	m.afresh(m.offlineJob("library", "1"), m.cache.flags(chunked)...)
	requireRan(t, m.afresh(m.offlineJob("library", "1"), m.cache.flags(withMounts)...))
	requireRan(t, m.afresh(m.offlineJob("library", "2"), m.cache.flags(withMounts)...), "fetch", "build")
	requireRan(t, m.afresh(m.offlineJob("library", "3"), m.cache.flags(withMounts)...), "build")
}

func TestAStepThatWritesNothingToItsMountDoesNotKeepRunning(t *testing.T) {
	m := newTeam(t)
	m.afresh(m.offlineJob("", "1"), m.cache.flags(chunked)...)
	m.afresh(m.offlineJob("", "2"), m.cache.flags(withMounts)...) // the step may run here, since the cache has no mounts yet
	for i, attributes := range []string{withMounts, "compression=gzip,cache-mounts=true", withMounts, withMounts} {
		requireRan(t, m.afresh(m.offlineJob("", fmt.Sprint(3+i)), m.cache.flags(attributes)...), "build")
	}
}

func TestAJobThatFoundNoCacheKeepsTheMountOfOneThatLooksLikeIt(t *testing.T) {
	m := newTeam(t)
	m.afresh(m.offlineJob("first", "1"), m.cache.flags(withMounts)...)
	// This job started while the first one was still running, so its import found nothing.
	m.afresh(m.offlineJob("second", "1"), append(m.cache.named("empty").importFlags(), m.cache.exportFlags(withMounts)...)...)
	for _, deps := range []string{"first", "second"} {
		requireRan(t, m.afresh(m.offlineJob(deps, "2"), m.cache.importFlags()...), "build")
	}
}

func TestAMountThatNoStepOpensReachesAnotherRepositoryWithoutMoving(t *testing.T) {
	m := newTeam(t)
	app := m.job("app", stepIn("work", "fetch", "head -c 5000000 /dev/urandom > /c/big; md5sum /c/big > /sum"))
	m.afresh(app, m.cache.flags(withMounts)...)
	m.link.TakeTraffic()
	flags := append(m.cache.importFlags(), harness.ExportFlags(m.ref("other"), withMounts)...)
	daemon := start(t, patient)
	requireRan(t, must(app.runOn(daemon, flags...))(t))
	traffic := m.link.TakeTraffic()
	require.Less(t, traffic.BytesDown+traffic.BytesUp, int64(500_000))
	requireRan(t, m.afresh(app.then(stepIn("work", "check", "md5sum -c /sum")), harness.ImportFlags(m.ref("other"))...), "check")
}

func testProfilesOutliveABuilderThatIsNotLazy(m team) {
	const size = 3_000_000
	m.cache = m.cache.forOneBuild()
	data := m.job("app", sizedStep("data", size))
	// The words make the commands alike, so that each is given the other's profile.
	read := func(before string) testJob {
		return data.then("RUN " + before + "; md5sum /data # one two three four five six seven eight nine ten eleven twelve\n")
	}
	m.afresh(data, m.cache.flags(chunked)...)
	m.afresh(read("true"), m.cache.flags(chunked)...)
	notLazy := start(m.T, lazinessOff)
	for _, attributes := range []string{chunked, chunked + ",merge=false"} {
		requireRan(m.T, must(read("sync").runOn(notLazy, m.cache.flags(attributes)...))(m.T))
	}

	// Only a profile makes a builder fetch the file before the step reads it.
	reader := start(m.T, patient)
	await, release := stepBarrier(m.T, 2)
	ended := make(chan error, 1)
	go func() {
		_, err := read(await).runOn(reader, m.cache.importFlags()...)
		ended <- err
	}()
	var fetched int64
	for deadline := time.Now().Add(30 * time.Second); fetched < size && len(ended) == 0 && time.Now().Before(deadline); {
		time.Sleep(300 * time.Millisecond)
		fetched = statusOf(m.T, reader).Total.Bytes
	}
	release()
	require.NoError(m, <-ended)
	require.GreaterOrEqual(m, fetched, int64(size), "the profile is gone")
}
