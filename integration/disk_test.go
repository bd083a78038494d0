package integration

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// diskUsage returns the total size that buildctl du reports.
func diskUsage(t *testing.T, daemon *harness.Daemon) (used int64) {
	for size := range strings.FieldsSeq(must(harness.Output(daemon.Buildctl("du", "--format", "{{range .}}{{.Size}} {{end}}")))(t)) {
		used += must(strconv.ParseInt(size, 10, 64))(t)
	}
	return used
}

// filesUnder returns the total size of the files under dir.
// Mounted layers are not counted, because the daemon's mounts are in a separate namespace.
func filesUnder(t *testing.T, dir string) int64 {
	var listing string
	// Retry, because du fails if a file is deleted while it runs, and a daemon's start-up probe deletes its files.
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		var err error
		listing, err = harness.Output(host.Command("rootlesskit", "du", "--summarize", "--bytes", "--exclude=*.db", dir))
		require.NoError(t, err)
	}, 30*time.Second, 100*time.Millisecond)
	return must(strconv.ParseInt(strings.Fields(listing)[0], 10, 64))(t)
}

func TestDiskUsageCountsAllThatIsOnDisk(t *testing.T) {
	t.Parallel()
	for name, attributes := range map[string]string{"lazy": chunked, "streamed": usersFlags} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.buildAndStop(s.ours(), s.dockerfile(""), append(s.cacheFlags(attributes), pushTo(s.ref("app"))...)...)
			daemon, rest := start(t, patient), ""
			for round, c := range []struct {
				step  string
				flags []string
			}{
				{"RUN head -c 9000000 /dev/zero > /a\nRUN head -c 9000000 /dev/zero > /b\n", s.importFlags()},
				{readBig, nil},
				{"", []string{"--output", "type=oci,dest=" + t.TempDir() + "/image.tar"}},
			} {
				rest += c.step
				s.build(daemon, rest, c.flags...)
				if round == 1 {
					daemon = restarted(t, daemon, patient)
				}
				require.InDelta(t, filesUnder(t, daemon.StateDir), diskUsage(t, daemon), 2e6, "round %d", round)
			}
			pruneAll(t, daemon)
			require.Empty(t, must(os.ReadDir(filepath.Join(daemon.StateDir, "lazylayer-v1/sources-v1")))(t))
		})
	}
}

func TestADaemonThatIsNeverIdleUnmountsUnusedLayers(t *testing.T) {
	s := newScene(t)
	stamp, daemon := s.fill(s.ours(), chunked), s.impatient()
	s.startEndlessBuild(daemon)
	inUse := lazyMounts(t, daemon)
	requireLazyHit(t, s.build(daemon, printStamp, s.importFlags()...), stamp)
	require.Eventually(t, func() bool { return lazyMounts(t, daemon) == inUse }, time.Minute, 100*time.Millisecond)
	requireLazyHit(t, s.build(daemon, readBig+printStamp), stamp)
}

const noRoom = "since the disk or the GC policy has no room for them"

func TestIdleWorkStaysUnderTheGCLimit(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	daemon := start(t, impatient(harness.DaemonOptions{Config: "[[worker.oci.gcpolicy]]\nall = true\nmaxUsedSpace = 40000000\n"}))
	s.build(daemon, printStamp, s.importFlags()...)
	require.NoError(t, daemon.AwaitLog(noRoom, 1, time.Minute))
	require.Less(t, filesUnder(t, daemon.StateDir), int64(40_000_000))
	require.Contains(t, waysOf(statusOf(t, daemon)), "native", "what fits is extracted")
	requireLazyHit(t, s.build(daemon, readBig+printStamp), stamp)
}

func TestIdleWorkDoesNotFillTheDisk(t *testing.T) {
	s := newScene(t)
	stamp, dir := s.fill(s.ours(), chunked), tempDir(t)
	daemon := start(t, impatient(harness.DaemonOptions{
		Dir: dir, Flags: []string{"--oci-worker-gc=false"},
		Wrapper: []string{"sh", "-c", `mkdir "$0" && mount -t tmpfs -o size=48m none "$0" && exec "$@"`, dir + "/state"},
	}))
	requireLazyHit(t, s.build(daemon, printStamp, s.importFlags()...), stamp)
	require.NoError(t, daemon.AwaitLog(noRoom, 1, time.Minute))
	requireLazyHit(t, s.build(daemon, "RUN head -c 3000000 /dev/zero > /more\n"+printStamp), stamp)
}
