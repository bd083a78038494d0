package integration

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// stepBarrier returns a shell command that waits until count steps have run it, or until release is called.
func stepBarrier(t *testing.T, count int) (command string, release func()) {
	var arrived atomic.Int64
	open := make(chan struct{})
	release = sync.OnceFunc(func() { close(open) })
	command = midStep(t, func() {
		if arrived.Add(1) == int64(count) {
			release()
		}
		<-open
	})
	t.Cleanup(release)
	return command, release
}

// onAllAtOnce empties the builders, and runs one job on each. It calls ended whenever a job ends.
func onAllAtOnce(t *testing.T, builders []*harness.Daemon, jobs []testJob, ended func(), flags []string) []harness.Build {
	t.Helper()
	for _, builder := range builders {
		pruneAll(t, builder)
	}
	builds, errs := make([]harness.Build, len(jobs)), make([]error, len(jobs))
	var running sync.WaitGroup
	for i, j := range jobs {
		running.Go(func() {
			defer ended()
			builds[i], errs[i] = j.runOn(builders[i], flags...)
		})
	}
	running.Wait()
	require.NoError(t, errors.Join(errs...))
	return builds
}

func testRacingExportsAllSurvive(m team) {
	builders := []*harness.Daemon{m.builder}
	for len(builders) < 8 {
		builders = append(builders, start(m.T, patient))
	}
	for round := range testRounds(m.T, 1) {
		m.Run(fmt.Sprint("round ", round), func(t *testing.T) {
			m := m
			m.scene = &scene{t, m.registry, m.link, m.address}
			if round%2 == 0 {
				m.race(builders, round)
				return
			}
			m.cache = m.cache.sibling(fmt.Sprint("-", round))
			seed := m.job("seed", stampStep("seed"))
			m.afresh(seed, m.cache.flags(withMounts)...)
			m.race(builders, round)
			require.Equal(t, []string{"seed"}, m.hitsAmong(seed))
		})
	}
}

// race ends one job on each builder at the same moment, and checks that each job then has its hits and its files.
// A job puts one file in a mount of its own, and one in a mount that all jobs have.
func (m team) race(builders []*harness.Daemon, round int) {
	await, release := stepBarrier(m.T, len(builders))
	var racing, later []testJob
	for i := range builders {
		name, file := fmt.Sprint("job", i), fmt.Sprintf("%d.%d", i, round)
		write := fmt.Sprintf("echo %s > /c/%[1]s", file)
		j := m.job(name, stepIn(name, "own", write), stepIn("common", "common", write+"; "+await))
		racing = append(racing, j)
		mounts := "--mount=type=cache,target=/own,id=" + name + " --mount=type=cache,target=/common,id=common"
		later = append(later, j.then(fmt.Sprintf("RUN %s echo saw $(cat /own/%s /common/%[2]s)\n", mounts, file)))
	}
	attributes := withMounts
	if m.cache.isLocal() {
		attributes += ",ignore-error=true" // the client fails if another client is writing index.json
	}
	// A job that ends early has failed, and the others must not wait for it.
	onAllAtOnce(m.T, builders, racing, release, m.cache.flags(attributes))
	for i, build := range onAllAtOnce(m.T, builders, later, release, m.cache.importFlags()) {
		requireRan(m.T, build)
		requireLazyHit(m.T, build, fmt.Sprintf("saw %d.%d %[1]d.%[2]d", i, round))
	}
}
