package integration

// These tests imitate a reboot by changing the journal's boot ID. hack/soak power cuts a real machine's power.

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"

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

// A copy of a mounted disk image has what a power cut would leave: none of the writes that are still in memory.
func TestWhatIdleWorkWroteSurvivesAPowerCut(t *testing.T) {
	if os.Geteuid() != 0 && os.Getenv("CI") == "" {
		t.Skip("mounting a disk image needs root")
	}
	s := newScene(t)
	const inMount = "RUN --mount=type=cache,target=/c "
	const sums = "echo sums $(cat /bin/busybox /app/big /stamp /c/* | md5sum)"
	s.buildAndStop(s.ours(), s.dockerfile(inMount+"seq 100000 > /c/stored\n"), s.cacheFlags(withMounts)...)
	disk, afterCut := filepath.Join(t.TempDir(), "disk"), filepath.Join(t.TempDir(), "disk")
	require.NoError(t, harness.FormatDisk(disk))
	onDisk := func(image string) harness.DaemonOptions {
		dir := tempDir(t)
		mount := fmt.Sprintf("mkdir %s/state; mount -o loop %s %[1]s/state", dir, image)
		return harness.DaemonOptions{Dir: dir, Rootful: true, Wrapper: after(mount)}
	}

	daemon := start(t, impatient(onDisk(disk)))
	before := s.build(daemon, inMount+"seq 200000 > /c/written; ls /c/stored && "+sums, s.importFlags()...)
	require.NoError(t, daemon.AwaitLog(`cache mount \"/c\" is a native directory`, 1, time.Minute))
	must(harness.Output(exec.Command("cp", "--sparse=always", disk, afterCut)))(t)
	require.NoError(t, daemon.Stop())

	later := s.build(start(t, onDisk(afterCut)), inMount+sums)
	require.Len(t, linesAfter("sums", before), 1, before.Progress)
	require.Equal(t, linesAfter("sums", before), linesAfter("sums", later), later.Progress)
}

// A crash rarely falls inside the swap, so this test writes the state that it would leave.
const lazyWorkerDir = "/lazylayer-v1/runc-stargz"

func snapshotOfLazyMount(t *testing.T, daemon *harness.Daemon) string {
	listings := must(filepath.Glob(daemon.StateDir + lazyWorkerDir + "/snapshots/snapshots/*/fs/listing"))(t)
	require.Len(t, listings, 1)
	return filepath.Dir(filepath.Dir(listings[0]))
}

func replaceInMountState(t *testing.T, stopped *harness.Daemon, old, replacement string) {
	db := must(bolt.Open(stopped.StateDir+lazyWorkerDir+"/metadata_v2.db", 0o600, nil))(t)
	require.NoError(t, db.Update(func(tx *bolt.Tx) error {
		records, key := tx.Bucket([]byte("_main")), []byte("lazylayer.cache-mount-v1")
		return records.ForEachBucket(func(id []byte) error {
			if state := records.Bucket(id).Get(key); state != nil {
				return records.Bucket(id).Put(key, bytes.Replace(state, []byte(old), []byte(replacement), 1))
			}
			return nil
		})
	}))
	require.NoError(t, db.Close())
}

func TestAMountThatAnEarlierReleaseLeftAsAnOverlayOpensWhole(t *testing.T) {
	s := newScene(t)
	s.inFreshMount("mkdir dir && echo stored > dir/kept && echo stored > changed && touch removed")
	daemon := start(t, patient)
	s.buildAndStop(daemon, s.onBase(mountStep("", "true")), s.importFlags()...)
	const makeUpper = `cd "$0" && rm data listing && mkdir dir && echo written > dir/new && echo written > changed && mknod removed c 0 0`
	must(harness.Output(host.Command("sh", "-c", makeUpper, snapshotOfLazyMount(t, daemon)+"/fs")))(t)
	replaceInMountState(t, daemon, `{\"lazy\"`, `{\"below\"`)
	build := must(restarted(t, daemon, patient).Build(s.onBase(runWithMount + "cd /c; echo saw $(ls) $(cat changed dir/*)")))(t)
	require.Equal(t, []string{"changed dir written stored written"}, linesAfter("saw", build))
}

func TestAMountSurvivesACrashWhileItsDirectoryIsSwapped(t *testing.T) {
	s := newScene(t)
	s.inFreshMount("touch stored")
	for name, want := range map[string]string{"fs.complete": "stored written", "fs": "complete"} {
		s.run("the complete directory is "+name, func(s *scene) {
			daemon := start(s.T, patient)
			s.buildAndStop(daemon, s.onBase(mountStep("", "touch written")), s.importFlags()...)
			snapshot := snapshotOfLazyMount(s.T, daemon)
			if name == "fs" {
				require.NoError(s, os.Rename(snapshot+"/fs", snapshot+"/fs.complete"))
			}
			complete := filepath.Join(snapshot, name)
			must(harness.Output(host.Command("sh", "-c", `mkdir "$0" && touch "$0/complete"`, complete)))(s.T)
			swap := fmt.Sprintf(`{\"swap\":%d,\"lazy\"`, must(os.Stat(complete))(s.T).Sys().(*syscall.Stat_t).Ino)

			replaceInMountState(s.T, daemon, `{\"lazy\"`, swap)

			build := must(restarted(s.T, daemon, patient).Build(s.onBase("RUN --mount=type=cache,target=/c echo found $(ls /c)")))(s.T)
			require.Equal(s, []string{want}, linesAfter("found", build))
			require.NoDirExists(s, snapshot+"/fs.complete")
		})
	}
}
