package integration

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

type sizes struct{ Layers, Originals, CacheMounts, Total int64 }

type cacheInspection struct {
	Steps []struct {
		Stage, Text string
		Number, Top int
		Size        int64
	}
	Sizes sizes
}

type room struct {
	Path, Step                   string
	Files                        int
	Size, StoredSize, UnreadSize int64
}

type usage struct {
	Total              room
	Directories, Files []room
	HasReads           bool
}

func TestTheToolsShowWhatMakesACacheBig(t *testing.T) {
	s := newScene(t)
	dockerfile := "FROM " + s.ref("base") + ` AS build
RUN mkdir -p /deps/a/b /deps/c && head -c 7000000 /dev/urandom > /deps/a/b/read && head -c 2000000 /dev/urandom > /deps/c/deleted
RUN --mount=type=cache,target=/mount rm /deps/c/deleted && head -c 300000 /dev/urandom > /mount/file && head -c 100000 /dev/urandom > /out
FROM scratch AS final
COPY --link --from=build /out /` + "\x1b[2J\n"
	source := "type=registry,ref=" + s.ref("cache") + ",mode=max," + chunked
	flags := append(s.cacheFlags(chunked+",cache-mounts=true"), archiveFlags(t)...)
	s.buildAndStop(s.ours(), dockerfile, flags...)
	require.False(t, reported[usage](t, "du", source).HasReads)
	require.Regexp(t, `(?m)^\S+ +\S+ +- +\d+ +/$`, printed(t, "du", source))
	s.buildAndStop(s.ours(), strings.Replace(dockerfile, "FROM scratch", "RUN cat /deps/a/b/read > /dev/null\nFROM scratch", 1), flags...)

	found := reported[cacheInspection](t, "inspect", source)
	var names []string
	var ofSteps, ofBlobs int64
	for _, step := range found.Steps {
		names, ofSteps = append(names, fmt.Sprintf("%s %d %s", step.Stage, step.Number, step.Text)), ofSteps+step.Size
	}
	require.Equal(t, []string{"build 1 FROM", "build 2 RUN mkdir", "build 3 RUN rm", "build 4 RUN cat", "final 1 COPY"}, names)
	require.InEpsilon(t, 9_000_000, found.Steps[1].Size, 0.01)
	for _, blob := range s.cacheLayers() {
		ofBlobs += blob.Size
	}
	require.Equal(t, ofSteps, found.Sizes.Layers)
	require.Equal(t, ofBlobs, found.Sizes.Total)
	require.InEpsilon(t, 100_000, found.Sizes.Originals, 0.05)
	require.InEpsilon(t, 300_000, found.Sizes.CacheMounts, 0.05)
	text := printed(t, "inspect", source)
	require.Regexp(t, `(?s)stage build .*\n9MB +\d+ +\[build 2\] RUN mkdir.*stage final.*COPY \(line 6\).*\n/mount .* originals: .* cache mounts\n\S+ +total\n$`, text)
	require.Contains(t, printed(t, "inspect", "--layers", source), "DIGEST")

	// The names survive a conversion, and a copy to a directory.
	dir := t.TempDir()
	convert(t, source, "type=local,dest="+dir)
	require.Equal(t, text, printed(t, "inspect", "src="+dir+",Type=local"))

	used := reported[usage](t, "du", "--top=2", source, "/deps")
	require.Equal(t, []string{"/deps/a/b", "/deps/c"}, []string{used.Directories[0].Path, used.Directories[1].Path})
	require.Equal(t, room{Path: "/deps", Files: 2, Size: 9_000_000}, room{Path: used.Total.Path, Files: used.Total.Files, Size: used.Total.Size})
	require.InEpsilon(t, 9_000_000, used.Total.StoredSize, 0.01)
	require.Zero(t, used.Files[0].UnreadSize)
	require.Equal(t, "/deps/c/deleted", used.Files[1].Path)
	require.InDelta(t, 2_000_000, used.Files[1].UnreadSize, 512<<10, "a frame at its edge may have been read")
	require.Contains(t, used.Files[1].Step, "[build 2] RUN mkdir")
	require.Equal(t, 1, reported[usage](t, "du", "--chain=final", source).Total.Files)
	require.Equal(t, "/base/unread", reported[usage](t, "du", s.ref("base")).Files[0].Path, "an image without indexes works too")
	require.NotContains(t, printed(t, "du", source), "\x1b")

	require.Equal(t, "a a/b a/b/read c", namesIn(t, "--recursive", source, "/deps"))
	stdout, stderr, _ := lazylayerd(t, "ls", "--chain=final", source)
	require.Regexp(t, `^file .* \\x1b\[2J\n$`, stdout)
	require.Regexp(t, fmt.Sprintf(`^showing layer %d, from \[final 1\] COPY \(line 6\); --chain selects another`, found.Steps[4].Top), stderr)

	requireRefusal(t, 1, "has no file at or below /missing", "du", source, "/missing")
	requireRefusal(t, 1, `there is no layer "test"`, "ls", "--chain=test", source)
	requireRefusal(t, 1, "needs ref=", "du", "type=registry,mode=max")
	requireRefusal(t, 2, "at least 1", "du", "--top=0", source)
	_, stderr, _ = lazylayerd(t, "inspect", "type=s3,secret_access_key=hunter2")
	require.Equal(t, "lazylayerd: a cache of type \"s3\" cannot be opened by this command, which reads type=registry and type=local\n", stderr)
}

type stepSummary struct {
	Steps []struct {
		Name, Result, Cause string
		cost
	}
	ExportSeconds float64
	SentBytes     int64
}

func TestABuildEndsWithASummaryByStep(t *testing.T) {
	s := newScene(t)
	file := tempDir(t) + "/summaries"
	build := func(rest string) (harness.Build, stepSummary, harness.Traffic) {
		daemon := start(t, harness.DaemonOptions{Flags: []string{"--summary-file", file}})
		build, _ := daemon.Build(s.dockerfile(rest), append(s.cacheFlags(chunked), "--opt", "build-arg:SECRET=hunter2")...)
		require.NoError(t, daemon.Stop())
		lines := strings.Split(strings.TrimSpace(string(must(os.ReadFile(file))(t))), "\n")
		require.NotContains(t, lines[len(lines)-1], "hunter2")
		return build, decode[stepSummary](t, []byte(lines[len(lines)-1])), s.link.TakeTraffic()
	}
	first, summary, traffic := build("")
	require.InEpsilon(t, traffic.BytesUp, summary.SentBytes, 0.01)
	require.Positive(t, summary.ExportSeconds)
	require.NotContains(t, first.Progress, "0 layers")
	require.NotContains(t, first.Progress, "CACHED")

	second, summary, _ := build("ARG SECRET\nRUN cat /app/big > /dev/null; : $SECRET\nFROM scratch\nCOPY --from=cached /base/data /")
	require.Len(t, summary.Steps, 4)
	require.Equal(t, []string{"cached", "cached", "ran", "ran"}, []string{summary.Steps[0].Result, summary.Steps[1].Result, summary.Steps[2].Result, summary.Steps[3].Result})
	reader := summary.Steps[2]
	require.Equal(t, "[cached 4/4] RUN cat /app/big > /dev/null; : $SECRET", reader.Name)
	require.Equal(t, "the build that exported the cache did not have this step", reader.Cause)
	require.Greater(t, reader.Bytes, int64(23_000_000))
	require.Positive(t, reader.WaitedSeconds)
	require.Regexp(t, `(?s)lazylayer: where the time went\n.*s  cached: 2 steps done\n.*s  ran: \[cached 4/4\] RUN cat .*fetched 2\d.*s  exporting cache to registry done\n.*s  in all; fetched 2\d\S*MB, sent `, second.Progress)
	require.Contains(t, second.Progress, `lazylayer: fetching and hashing "/base/data"`)
	require.Len(t, regexp.MustCompile(`(?m)^#\d+ CACHED$`).FindAllString(second.Progress, -1), 2, second.Progress)

	failed, summary, _ := build("RUN false")
	require.Equal(t, "failed", summary.Steps[2].Result)
	require.Regexp(t, `s  failed: \[\d/\d\] RUN false`, strings.ReplaceAll(failed.Progress, "cached ", ""))
}
