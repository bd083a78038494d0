package integration

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var (
	upgrading   = harness.DaemonOptions{Env: []string{"LAZYLAYER_UPGRADE_ZSTD_CACHE=true"}}
	lazinessOff = harness.DaemonOptions{Env: []string{"LAZYLAYER_UPGRADE_ZSTD_CACHE=true", "LAZYLAYER_LAZY= Off\r"}}
	stockDaemon = harness.DaemonOptions{Program: harness.Buildkitd}
)

func TestStockAndOursTakeTurnsOnOneCacheTag(t *testing.T) {
	s := newScene(t)
	// Every turn uses the same flags. Each turn adds a step, which all later turns must find in the cache.
	flags, dockerfile := append(s.cacheFlags("compression=zstd"), pushTo(s.ref("app"))...), s.smallDockerfile("")
	var shipped []string
	for turn, c := range []struct {
		options harness.DaemonOptions
		says    string
	}{
		{stockDaemon, ""},
		{upgrading, "4 layers downloaded and mounted without extraction"},
		{harness.DaemonOptions{Flags: []string{"--upgrade-zstd-cache"}}, "5 layers mounted lazily "}, // no comma follows, so none is streamed
		{lazinessOff, "lazy layers are off: LAZYLAYER_LAZY turns them off"},
		{stockDaemon, "extracting"},
		{upgrading, "7 layers mounted lazily, 1 streamed"},
		{stockDaemon, "extracting"},
	} {
		if turn > 0 {
			dockerfile += "RUN cat /proc/sys/kernel/random/uuid >> /turns\n"
		}
		build := s.buildAndStop(start(t, c.options), dockerfile, flags...)
		require.Contains(t, build.Progress, c.says)
		if cached, executed := build.Runs(); turn > 0 {
			require.Equal(t, []int{turn + 1, 1}, []int{cached, executed}, build.Progress)
		}
		// The image's existing layers stay the same until stock builds from our cache.
		if turn < 4 {
			before := shipped
			shipped = nil
			for _, layer := range s.layersOf("app") {
				shipped = append(shipped, layer.MediaType+" "+layer.Digest.String())
			}
			require.True(t, slices.Equal(before, shipped[:len(before)]), "turn %d: %v became %v", turn, before, shipped)
		}
	}
	require.Equal(t, "6 /turns\n", s.runImage("app", "wc", "-l", "/turns"))
}

func TestSwitchesLeaveOtherExportsAloneAndRefuseNonsense(t *testing.T) {
	s := newScene(t)
	daemon := start(t, upgrading)
	for _, attributes := range []string{"compression=gzip", "compression=zstd,force-compression=false"} {
		must(daemon.Build(s.smallDockerfile(""), harness.ExportFlags(s.ref("cache"), attributes)...))(t)
		for _, layer := range s.cacheLayers() {
			require.Empty(t, layer.Annotations[tocAnnotation], attributes)
		}
	}
	for _, variable := range []string{"LAZYLAYER_LAZY", "LAZYLAYER_UPGRADE_ZSTD_CACHE"} {
		command := exec.Command(must(host.Path(harness.Lazylayerd))(t), "buildkitd", "--root", t.TempDir())
		command.Env = []string{variable + "=maybe"}
		_, stderr, exit := finish(t, command)
		require.Contains(t, stderr, variable+`="maybe" is neither on nor off`)
		require.Equal(t, 2, exit)
	}
	requireRefusal(t, 1, "--summary-file: open /nonexistent/summary.json", "buildkitd", "--root", t.TempDir(), "--summary-file", "/nonexistent/summary.json")

	behindSocket := start(t, harness.DaemonOptions{Program: harness.Buildkitd, Snapshotter: true, Env: lazinessOff.Env})
	require.True(t, must(behindSocket.Build(s.smallDockerfile("")))(t).Extracted())
	require.Contains(t, behindSocket.Log(), "LAZYLAYER_LAZY turns them off")
}

func TestStockAndOursTakeTurnsOnOneStateDirectory(t *testing.T) {
	s := newScene(t)
	dir := tempDir(t)
	turn := func(options harness.DaemonOptions, wantCached, wantRecords int) *harness.Daemon {
		t.Helper()
		options.Dir = dir
		daemon := start(t, options)
		// A prune makes BuildKit drop the cache keys of results that it cannot load.
		must(harness.Output(daemon.Buildctl("prune", "--filter", "id==none")))(t)
		build := must(daemon.Build(s.smallDockerfile("")))(t)
		cached, _ := build.Runs()
		require.Equal(t, wantCached, cached, build.Progress)
		records := strings.Fields(must(harness.Output(daemon.Buildctl("debug", "histories", "--format", "{{.Record.Ref}}")))(t))
		require.Len(t, records, wantRecords)
		for _, record := range records {
			require.Contains(t, must(harness.Output(daemon.Buildctl("debug", "logs", "--progress=plain", record)))(t), "RUN mkdir /app")
		}
		require.NoError(t, daemon.Stop())
		return daemon
	}
	turn(stockDaemon, 0, 1)
	require.Contains(t, turn(harness.DaemonOptions{}, 0, 1).Log(), "runc-overlayfs is left alone")
	turn(stockDaemon, 2, 2)
	turn(lazinessOff, 2, 3)
	turn(harness.DaemonOptions{}, 2, 2)
	turn(withoutFUSE, 2, 4)
	turn(stockDaemon, 2, 5)
}

type buildSummary struct {
	Ref             string
	Succeeded, Lazy bool
	Ways            map[string]int
	Total           cost
	Fallbacks       []string
}

func summariesIn(t *testing.T, path string) (all []buildSummary) {
	for line := range strings.Lines(string(must(os.ReadFile(path))(t))) {
		all = append(all, decode[buildSummary](t, []byte(line)))
	}
	return all
}

func TestADaemonlessBuildLeavesASummary(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	dir := tempDir(t)
	s.daemonless(harness.Lazylayerd, "LAZYLAYER_SUMMARY_FILE="+dir+"/summary.json", "RUN cat /app/big > /dev/null", append(s.importFlags(), "--metadata-file", dir+"/metadata.json")...)
	summary, traffic := decode[buildSummary](t, must(os.ReadFile(dir+"/summary.json"))(t)), s.link.TakeTraffic()
	require.True(t, summary.Succeeded && summary.Lazy && summary.Ref != "")
	require.Equal(t, map[string]int{"lazy": 4}, summary.Ways)
	require.Empty(t, summary.Fallbacks)
	require.InDelta(t, traffic.BytesDown, summary.Total.Bytes, 100_000)
	require.Len(t, slices.DeleteFunc(traffic.Requests, func(r harness.Request) bool { return r.Range == "" }), int(summary.Total.Requests))
	require.Positive(t, summary.Total.WaitedSeconds)
	metadata := decode[map[string]json.RawMessage](t, must(os.ReadFile(dir+"/metadata.json"))(t))
	require.Equal(t, summary, decode[buildSummary](t, metadata["lazylayer.summary"]))
}

func TestEachBuildsSummaryHasItsOwnLayersAndFallbacks(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.smallDockerfile(""), s.cacheFlags(chunked)...)
	path := filepath.Join(tempDir(t), "summaries.json")
	daemon := start(t, harness.DaemonOptions{Flags: []string{"--summary-file", path}})
	must(daemon.Build(s.smallDockerfile("RUN true"), s.importFlags()...))(t)
	_, err := daemon.Build("FROM " + s.ref("base") + "\nRUN false")
	require.Error(t, err)
	must(daemon.Build("FROM scratch\nCOPY Dockerfile /"))(t)
	require.NoError(t, daemon.Stop())
	require.Regexp(t, `build summary: layers: 4 lazy; fetched \S+ in \d+ requests; waited \d`, daemon.Log())

	options := withoutFUSE
	options.Flags = []string{"--summary-file", path}
	s.buildAndStop(start(t, options), s.smallDockerfile("RUN true"), s.importFlags()...)
	cacheSize := sizeOf(s.cacheLayers())
	require.NoError(t, os.Remove(s.registry.BlobPath(s.bigLayer().Digest)))
	s.buildAndStop(start(t, harness.DaemonOptions{Flags: options.Flags}), s.smallDockerfile("RUN true"), s.importFlags()...)

	all := summariesIn(t, path)
	require.Len(t, all, 5)
	require.Equal(t, map[string]int{"lazy": 4}, all[0].Ways)
	require.False(t, all[1].Succeeded)
	require.Equal(t, map[string]int{"streamed": 2}, all[1].Ways)
	require.Equal(t, []string{"streamed: it has no zstd:chunked index"}, all[1].Fallbacks)
	require.Equal(t, sizeOf(s.layersOf("base")), all[1].Total.Bytes)
	require.Empty(t, all[2].Ways)
	require.Zero(t, all[2].Total)
	require.Equal(t, map[string]int{"extracted": 4}, all[3].Ways)
	require.Equal(t, []int64{cacheSize, 4}, []int64{all[3].Total.Bytes, all[3].Total.Requests})
	require.Contains(t, all[3].Fallbacks[0], "FUSE is not available")
	require.Contains(t, all[4].Fallbacks[0], "the cache cannot be used for this step")
}
