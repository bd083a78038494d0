package integration

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func chunksDir(daemon *harness.Daemon) string {
	if daemon.SnapshotterDir != "" {
		return filepath.Join(daemon.SnapshotterDir, "snapshotter-v1/chunks-v1")
	}
	return filepath.Join(daemon.StateDir, "lazylayer-v1/chunks-v1")
}

// packsOf lists the chunk cache's pack files, and also their record files.
func packsOf(daemon *harness.Daemon) []string {
	files, _ := filepath.Glob(filepath.Join(chunksDir(daemon), "*"))
	return files
}

func chunkBytes(daemon *harness.Daemon) (total int64) {
	for _, pack := range packsOf(daemon) {
		if info, err := os.Stat(pack); err == nil {
			total += info.Size()
		}
	}
	return total
}

func TestChunksGoWithTheirSnapshots(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	for name, options := range map[string]harness.DaemonOptions{"built in": {}, "snapshotter": {Program: harness.Buildkitd, Snapshotter: true}} {
		s.run(name, func(s *scene) {
			daemon := start(s.T, options)
			for range 2 {
				requireLazyHit(s.T, s.build(daemon, readAll(""), s.importFlags()...), root)
				require.Greater(s, chunkBytes(daemon), int64(24_000_000))
				pruneAll(s.T, daemon)
				requireNothingLeft(s.T, daemon)
			}
		})
	}
}

func TestPruneTakesOnlyWhatBelongsToWhatItRemoves(t *testing.T) {
	s := newScene(t)
	require.NoError(t, s.registry.PushImage("other", ocispec.ImageConfig{}, harness.Tar(harness.File("data", 0o644, harness.Content(5, 16<<20)))))
	convert(t, s.ref("other"), s.ref("other"))
	daemon := s.ours()
	kept := s.lazyBase() + newStamp
	stamp := stampOf(t, must(daemon.Build(kept+changedStep(0)))(t))
	must(daemon.Build(kept + "RUN --mount=from=" + s.ref("other") + ",target=/other cat /other/data /base/* | wc -c"))(t)
	before := chunkBytes(daemon)
	// The other image's record is the only one that has neither a parent nor a child.
	usage := must(harness.Output(daemon.Buildctl("du", "--format", `{{range .}}{{if not .Mutable}}{{.ID}} {{.Parents}}{{"\n"}}{{end}}{{end}}`)))(t)
	var filter string
	for line := range strings.Lines(usage) {
		if id, isBase := strings.CutSuffix(line, " []\n"); isBase && strings.Count(usage, id) == 1 {
			filter = "id==" + id
		}
	}
	require.NotEmpty(t, filter, usage)
	require.Eventually(t, func() bool {
		_, err := harness.Output(daemon.Buildctl("prune", "--all", "--filter", filter))
		return err == nil && chunkBytes(daemon) < before-7<<20
	}, time.Minute, 200*time.Millisecond)
	require.Greater(t, chunkBytes(daemon), int64(4<<20), "the base image is still there")
	require.Equal(t, stamp, stampOf(t, must(daemon.Build(kept+changedStep(1)))(t)), "and so is the step on it")
}

func TestBuildsOutliveTheChunkCache(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	for name, damage := range map[string]func(pack string) error{
		"overwritten": func(pack string) error {
			info, err := os.Stat(pack)
			if err != nil {
				return err
			}
			return os.WriteFile(pack, harness.Content(1, int(info.Size())), 0o600)
		},
		"truncated": func(pack string) error { return os.Truncate(pack, 1000) },
		"deleted":   func(pack string) error { return os.RemoveAll(filepath.Dir(pack)) },
	} {
		s.run(name, func(s *scene) {
			options := harness.DaemonOptions{Dir: tempDir(s.T)}
			daemon := start(s.T, options)
			damageAll := func() {
				for _, pack := range packsOf(daemon) {
					if strings.HasSuffix(pack, ".pack") && damage(pack) != nil {
						s.Error("could not damage", pack)
					}
				}
			}
			// After the first half is read, the read-ahead data is in the chunk cache but not yet
			// in the kernel's page cache.
			halfway := "head -c 12000000 /app/big > /dev/null; " + midStep(s.T, damageAll) + ";"
			requireLazyHit(s.T, s.build(daemon, readAll(halfway), s.importFlags()...), root)
			require.NoError(s, daemon.Stop())
			damageAll()
			s.requireAllRead(start(s.T, options), s.address, root)
		})
	}
	s.run("a full disk", func(s *scene) {
		dir := tempDir(s.T)
		script := fmt.Sprintf(`mkdir -p %s && mount -t tmpfs -o size=1m none %[1]s && exec "$@"`, dir+"/state/lazylayer-v1/chunks-v1")
		s.requireAllRead(start(s.T, harness.DaemonOptions{Dir: dir, Wrapper: []string{"sh", "-c", script, "sh"}}), s.address, root)
	})
}

func TestASmallChunkCacheKeepsItsCapAndALongStepItsLayers(t *testing.T) {
	s := newScene(t)
	root, big := s.fillAndDescribe(), s.bigLayer().Digest
	daemon := start(t, impatient(harness.DaemonOptions{Flags: []string{"--chunk-cache-size", "8MiB"}}))
	lose := midStep(t, func() {
		if daemon.AwaitLog("layer "+big.String()+" is local", 1, time.Minute) == nil {
			_ = os.Remove(s.registry.BlobPath(big))
		}
	})
	requireLazyHit(t, s.build(daemon, readAll(lose+";"), s.importFlags()...), root)
	require.NoFileExists(t, s.registry.BlobPath(big))
	require.InDelta(t, 6<<20, chunkBytes(daemon), 2<<20)

	for _, size := range []string{"500", "-1g", "big"} {
		requireRefusal(t, 2, "--chunk-cache-size: \""+size+"\" is not a size of 8MiB or more", "buildkitd", "--chunk-cache-size="+size)
	}
}

func TestStateIsPrivateToItsOwner(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	dir := tempDir(t)
	openToAll := []string{"sh", "-c", `mkdir -p -m 777 "$0/lazylayer-v1" && exec "$@"`, dir + "/state"}
	daemon := start(t, harness.DaemonOptions{Dir: dir, Wrapper: openToAll})
	s.build(daemon, printStamp, s.importFlags()...)
	ours := append(packsOf(daemon), chunksDir(daemon))
	for _, path := range append(ours, must(filepath.Glob(daemon.StateDir+"/lazylayer*"))(t)...) {
		require.Equal(t, fs.FileMode(0), must(os.Stat(path))(t).Mode().Perm()&0o077, path)
	}
	require.Greater(t, len(ours), 2)
}
