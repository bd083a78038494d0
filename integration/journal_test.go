package integration

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func unsyncedMarkers(daemon *harness.Daemon) []string {
	markers, _ := filepath.Glob(daemon.StateDir + "/*/unsynced-snapshots.*")
	return markers
}

func awaitSynced(t *testing.T, daemon *harness.Daemon) {
	require.Eventually(t, func() bool { return len(unsyncedMarkers(daemon)) == 0 }, time.Minute, 10*time.Millisecond)
}

// A test cannot crash the machine, so this one writes a marker with another boot's ID.
// That marker is the only sign of a crash that the next daemon would see.
func TestStepsThatWereNotOnDiskAreNoHitsAfterACrashOfTheMachine(t *testing.T) {
	s := newScene(t)
	for name, isRebooted := range map[string]bool{"the machine": true, "only the daemon": false} {
		s.run(name, func(s *scene) {
			daemon := start(s.T, patient)
			stamp := stampOf(s.T, s.build(daemon, "RUN grep ' / / ' /proc/self/mountinfo | grep -q volatile"))
			awaitSynced(s.T, daemon)

			var markers []string
			look := midStep(s.T, sync.OnceFunc(func() { markers = unsyncedMarkers(daemon) }))
			rest := laterStamp + "RUN " + look + "\nFROM cached\nCOPY --link --from=0 /later /copied\nRUN cat /later /copied\n"
			unsynced := laterStampOf(s.build(daemon, rest))
			require.Len(s, markers, 1)
			require.NoError(s, daemon.Stop())
			require.Empty(s, unsyncedMarkers(daemon))

			boot := strings.TrimSpace(string(must(os.ReadFile("/proc/sys/kernel/random/boot_id"))(s.T)))
			if require.Contains(s, markers[0], boot); isRebooted {
				markers[0] = strings.Replace(markers[0], boot, "3b1f5c0e-7a52-4d0b-9c1e-5f2a8d6e4b70", 1)
			}
			require.NoError(s, os.WriteFile(markers[0], nil, 0o644))
			daemon = restarted(s.T, daemon, patient)
			build := s.build(daemon, rest+printStamp+`RUN echo "later $(cat /copied)"`)
			require.True(s, build.Printed(stamp), "what was on disk stays a hit:\n%s", build.Progress)
			require.Equal(s, !isRebooted, build.Printed(unsynced), build.Progress)
			require.Equal(s, isRebooted, strings.Contains(daemon.Log(), "the machine went down before the latest steps were written to disk"))
			awaitSynced(s.T, daemon)
		})
	}
}
