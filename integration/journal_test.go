package integration

// These tests imitate a reboot by changing the journal's boot ID. hack/soak power cuts a real machine's power.

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const (
	journalName = "lazylayer-journal-v1"
	otherBoot   = "3b1f5c0e-7a52-4d0b-9c1e-5f2a8d6e4b70"
	droppedText = "went down before the latest steps were written to disk"
)

func journalPath(daemon *harness.Daemon) string {
	paths, _ := filepath.Glob(daemon.StateDir + "/*/" + journalName)
	return strings.Join(paths, "")
}

func journalOf(daemon *harness.Daemon) string {
	text, _ := os.ReadFile(journalPath(daemon))
	return string(text)
}

func awaitSynced(t *testing.T, daemon *harness.Daemon) {
	require.Eventually(t, func() bool { return strings.Count(journalOf(daemon), "\n") <= 1 }, time.Minute, 10*time.Millisecond)
}

func TestOnlyWhatWasNotOnDiskIsDroppedAfterACrashOfTheMachine(t *testing.T) {
	s := newScene(t)
	for _, lazy := range []string{"on", "off"} {
		for name, isRebooted := range map[string]bool{"the machine": true, "only the daemon": false} {
			s.run("lazy "+lazy+", "+name, func(s *scene) {
				options := harness.DaemonOptions{Env: append(slices.Clone(patient.Env), "LAZYLAYER_LAZY="+lazy)}
				daemon := start(s.T, options)
				const inMounts = "RUN --mount=type=cache,target=/synced --mount=type=cache,target=/written "
				first := s.build(daemon, inMounts+"touch /synced/a /written/a && grep ' / / ' /proc/self/mountinfo\n")
				require.Equal(s, lazy == "on", strings.Contains(first.Progress, "volatile"))
				awaitSynced(s.T, daemon)

				var path, journal string
				look := midStep(s.T, sync.OnceFunc(func() { path, journal = journalPath(daemon), journalOf(daemon) }))
				rest := laterStamp + "RUN --mount=type=cache,target=/written touch /written/b\n" +
					"FROM cached\nCOPY --link --from=0 /later /copied\nRUN cat /later /copied && " + look + "\n"
				unsynced := laterStampOf(s.build(daemon, rest))
				awaitSynced(s.T, daemon)
				require.NoError(s, daemon.Stop())
				require.NoFileExists(s, path)

				if isRebooted {
					journal = regexp.MustCompile(`^boot .*`).ReplaceAllString(journal, "boot "+otherBoot)
				}
				require.NoError(s, os.WriteFile(path, []byte(journal), 0o644))
				daemon = restarted(s.T, daemon, options)
				require.Equal(s, isRebooted, strings.Contains(daemon.Log(), droppedText))
				mounts := s.build(daemon, inMounts+"echo found $(find /synced /written -type f | sort)")
				want := map[bool]string{true: "/synced/a", false: "/synced/a /written/a /written/b"}[isRebooted]
				require.Equal(s, []string{want}, linesAfter("found", mounts))
				build := s.build(daemon, rest+printStamp+`RUN echo "later $(cat /copied)"`)
				require.True(s, build.Printed(stampOf(s.T, first)), "what was on disk stays a hit:\n%s", build.Progress)
				require.Equal(s, !isRebooted, build.Printed(unsynced), build.Progress)
				awaitSynced(s.T, daemon)
			})
		}
	}
}

func TestAnEarlierReleasesMarkerDropsItsSnapshots(t *testing.T) {
	s := newScene(t)
	daemon := start(t, patient)
	stamp, last := stampOf(t, s.build(daemon, "")), 0
	for _, entry := range must(os.ReadDir(daemon.StateDir + "/lazylayer-v1/runc-stargz/snapshots/snapshots"))(t) {
		last = max(last, must(strconv.Atoi(entry.Name()))(t))
	}
	unsynced := laterStampOf(s.buildAndStop(daemon, s.dockerfile(laterStamp)))
	marker := fmt.Sprintf("%s/lazylayer-v1/unsynced-snapshots.%s.%d", daemon.StateDir, otherBoot, last+1)
	require.NoError(t, os.WriteFile(marker, nil, 0o644))

	daemon = restarted(t, daemon, patient)
	require.Contains(t, daemon.Log(), droppedText)
	require.NoFileExists(t, marker)
	build := s.build(daemon, laterStamp+printStamp+`RUN echo "later $(cat /later)"`)
	require.True(t, build.Printed(stamp), build.Progress)
	require.NotEqual(t, unsynced, laterStampOf(build))
}
