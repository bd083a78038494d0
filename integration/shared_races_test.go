package integration

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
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

func TestAnExportThatIsOverwrittenInARegistryWritesAgain(t *testing.T) {
	m := newTeam(t)
	builders := []*harness.Daemon{m.builder, start(t, patient)}
	jobs := []testJob{m.job("a", stampStep("a")), m.job("b", stampStep("b"))}
	for _, tag := range []string{"marked", "unmarked"} {
		// Both exports pass their checks before either writes.
		var writes atomic.Int32
		first, second := make(chan struct{}), make(chan struct{})
		front := m.faultyFront(func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
			if putsOf("/unmarked.lazylayer")(r) {
				refuseWith(harness.TooManyReferences)(w, r, registry)
				return
			} else if putsOf("/manifests/" + tag)(r) {
				switch writes.Add(1) {
				case 1:
					<-second
					defer close(first)
				case 2:
					close(second)
					<-first
				}
			}
			registry.ServeHTTP(w, r)
		})
		m.cache = backends["registry"].start(m.scene).named(tag)
		onAllAtOnce(t, builders, jobs, func() {}, harness.CacheFlags(front+"/cache:"+tag, chunked))
		require.EqualValues(t, 3, writes.Load(), tag)
		require.Equal(t, []string{"a", "b"}, m.hitsAmong(jobs...), tag)
	}
}

func TestTheTargetsOfOneBuilderAllSurvive(t *testing.T) {
	m := newTeam(t)
	for _, kind := range []string{"registry", "local"} {
		m.cache = backends[kind].start(m.scene)
		await, release := stepBarrier(t, 3)
		jobs := []testJob{m.job("a", namedStep("a", "", await)), m.job("b", namedStep("b", "", await)), m.job("c", namedStep("c", "", await))}
		onAllAtOnce(t, slices.Repeat([]*harness.Daemon{m.builder}, 3), jobs, release, m.cache.flags(chunked+",ignore-error=true"))
		require.Equal(t, []string{"a", "b", "c"}, m.hitsAmong(jobs...), kind)
	}
}

func TestABucketWithoutConditionalWritesStillMerges(t *testing.T) {
	m := newTeam(t)
	b := m.startBucket()
	isConditional := func(r *http.Request) bool { return r.Header.Get("If-Match")+r.Header.Get("If-None-Match") != "" }
	for name, status := range map[string]int{"NotImplemented": http.StatusNotImplemented, "PreconditionFailed": http.StatusPreconditionFailed} {
		attributes := b.at(m.faultyFrontOf(b.Address, onlyWhile(isConditional, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
			w.WriteHeader(status)
			fmt.Fprintf(w, `<?xml version="1.0" encoding="UTF-8"?><Error><Code>%s</Code><Message>If-Match</Message></Error>`, name)
		}))).attributes
		m.cache = testCache{from: attributes, to: attributes}.named(name)
		first, second := m.job("a", stampStep("a")), m.job("b", stampStep("b"))
		m.afresh(first, m.cache.flags(chunked)...)
		m.afresh(second, m.cache.flags(chunked)...)
		require.Equal(t, []string{"a", "b"}, m.hitsAmong(first, second), name)
	}
}
