package sequences

import (
	"context"
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/moby/buildkit/client"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var growthBuilds = flag.Int("growth-builds", 14, "how many builds with new layers TestGrowth runs")

const (
	layerSize  = 10_000_000
	gcLimit    = 50_000_000
	buildEvery = 3 * time.Second
	// gcPeriod is the minimum time between two of BuildKit's garbage collections. The first runs a second after the
	// daemon starts.
	gcPeriod = time.Minute
	// backgroundDelay is how long our daemon must be idle before its background work starts.
	backgroundDelay = 10 * time.Second
	indexed         = "compression=zstd:chunked,compression-level=1"
)

// growth runs two daemons with the same GC limit, and a third daemon that builds the layers that they import.
type growth struct {
	*testing.T
	registry           *harness.Registry
	ours, stock, maker *harness.Daemon
}

func TestGrowth(t *testing.T) {
	t.Parallel()
	g := &growth{T: t, registry: startRegistry(t)}
	g.maker, g.stock, g.ours = g.start(harness.Lazylayerd), g.start(harness.Buildkitd), g.start(harness.Lazylayerd)
	g.publishBase()

	var samples []harness.Holdings
	pace := time.Tick(buildEvery)
	for i := range *growthBuilds {
		dockerfile, flags := g.newLayer(i)
		built := g.buildOnBoth(dockerfile+"RUN echo read $(cat /new | wc -c) && md5sum /new > /sum\n", flags...)
		require.True(t, built.Printed(fmt.Sprint("read ", layerSize)), built.Progress)
		require.Regexp(t, lazyLine, built.Progress)
		samples = append(samples, g.ours.Holdings())
		<-pace
	}
	t.Logf("after the last build: %s", g.figures())

	g.awaitCollection(pace)
	g.assertBounded("once collected, and never idle")
	g.awaitIdle()
	g.assertBounded("once idle")
	g.assertFlat(samples)
}

func (g *growth) start(program harness.Program) *harness.Daemon {
	dir, err := host.TempDir()
	require.NoError(g, err)
	g.Cleanup(func() { require.NoError(g, host.RemoveAll(dir)) })
	config := fmt.Sprintf("[[worker.oci.gcpolicy]]\nall = true\nreservedSpace = %d\nmaxUsedSpace = %[1]d\n", gcLimit)
	daemon, err := host.StartDaemon(harness.DaemonOptions{Program: program, Dir: dir, Config: config, Env: onlyLoopback})
	require.NoError(g, err)
	g.Cleanup(func() { require.NoError(g, daemon.Stop()) })
	daemon.Patience = patience
	return daemon
}

// publishBase converts the base image to zstd:chunked in advance, so that caches and images use the same blob for it.
// If one tar has two blobs, stock counts the layers above the second blob as empty, and collects too little.
func (g *growth) publishBase() {
	busybox, err := harness.BusyboxLayer()
	require.NoError(g, err)
	require.NoError(g, g.registry.PushImage("busybox", ocispec.ImageConfig{Env: []string{"PATH=/bin"}}, busybox))
	output := "type=image,push=true,force-compression=true,name=" + g.registry.Address + "/base," + indexed
	_, err = g.maker.Build("FROM "+g.registry.Address+"/busybox\n", "--output", output)
	require.NoError(g, err)
}

// newLayer publishes an indexed layer with the file /new, alternately in a cache and in an image. It returns the
// start of a Dockerfile that uses the layer, and the flags that the build needs.
func (g *growth) newLayer(i int) (dockerfile string, flags []string) {
	ref := fmt.Sprint(g.registry.Address, "/layers:", i)
	making := fmt.Sprintf("FROM %s/base\nRUN head -c %d /dev/urandom > /new # %d\n", g.registry.Address, layerSize, i)
	dockerfile, flags, publish := making, harness.ImportFlags(ref), harness.ExportFlags(ref, indexed)
	if i%2 == 1 {
		dockerfile, flags, publish = "FROM "+ref+"\n", nil, []string{"--output", "type=image,push=true,name=" + ref + "," + indexed}
	}
	_, err := g.maker.Build(making, publish...)
	require.NoError(g, err)
	return dockerfile, flags
}

// buildOnBoth runs a build on both daemons, and returns the result from ours.
func (g *growth) buildOnBoth(dockerfile string, flags ...string) (ours harness.Build) {
	var builds errgroup.Group
	builds.Go(func() (err error) { ours, err = g.ours.Build(dockerfile, flags...); return err })
	builds.Go(func() error { _, err := g.stock.Build(dockerfile, flags...); return err })
	require.NoError(g, builds.Wait())
	return ours
}

// awaitCollection keeps both daemons busy with empty builds, each of which requests a garbage collection. It returns
// once stock is within the limit, and ours is either within its bounds or has had enough time for a collection.
func (g *growth) awaitCollection(pace <-chan time.Time) {
	for began := time.Now(); ; <-pace {
		g.buildOnBoth("FROM scratch\n")
		waited := time.Since(began)
		if g.counted(g.stock) <= gcLimit && (len(g.excesses()) == 0 || waited > gcPeriod+5*buildEvery) {
			return
		}
		if waited > 3*gcPeriod {
			g.Fatalf("stock does not keep to the limit:\n%s", g.listRecords(g.stock))
		}
	}
}

// records are the lines of `buildctl du`.
func (g *growth) records(daemon *harness.Daemon) []*client.UsageInfo {
	ctx, cancel := context.WithTimeout(g.Context(), patience)
	defer cancel()
	c, err := client.New(ctx, daemon.Address)
	require.NoError(g, err)
	defer c.Close()
	records, err := c.DiskUsage(ctx)
	require.NoError(g, err)
	return records
}

// counted is the total of `buildctl du`.
func (g *growth) counted(daemon *harness.Daemon) (bytes int64) {
	for _, record := range g.records(daemon) {
		bytes += record.Size
	}
	return bytes
}

func (g *growth) listRecords(daemon *harness.Daemon) string {
	var list strings.Builder
	for _, r := range g.records(daemon) {
		fmt.Fprintf(&list, "%d bytes, in use: %t, shared: %t, %s\n", r.Size, r.InUse, r.Shared, r.Description)
	}
	return list.String()
}

// awaitIdle waits until the background work has had time to start, and then until our daemon has used almost no CPU
// for two seconds.
func (g *growth) awaitIdle() {
	time.Sleep(backgroundDelay)
	for deadline := time.Now().Add(10 * time.Minute); ; {
		before := g.ours.CPUSoFar()
		time.Sleep(2 * time.Second)
		if g.ours.CPUSoFar()-before <= 20*time.Millisecond {
			return
		}
		require.True(g, time.Now().Before(deadline), "the background work does not end")
	}
}

func (g *growth) diskUsed(daemon *harness.Daemon) int64 {
	bytes, err := host.DiskUsed(daemon)
	require.NoError(g, err)
	return bytes
}

func (g *growth) figures() string {
	describe := func(d *harness.Daemon) string {
		return fmt.Sprintf("%d MB on disk, %d MB in du, %+v", g.diskUsed(d)/1e6, g.counted(d)/1e6, d.Holdings())
	}
	return fmt.Sprintf("\n  ours:  %s\n  stock: %s", describe(g.ours), describe(g.stock))
}

// excesses describes each resource of which our daemon holds too much after a garbage collection.
func (g *growth) excesses() (found []string) {
	if ours, stock := g.diskUsed(g.ours), g.diskUsed(g.stock); ours > 2*stock {
		found = append(found, fmt.Sprintf("our state takes %d bytes, and stock's %d", ours, stock))
	}
	// Each layer was read completely, so only this many layers fit in the limit, plus the base.
	if mounts, room := g.ours.Holdings().Mounts, gcLimit/layerSize+1; mounts > room {
		found = append(found, fmt.Sprintf("%d layers are mounted, and the limit has room for %d", mounts, room))
	}
	return found
}

func (g *growth) assertBounded(when string) {
	g.Logf("%s: %s", when, g.figures())
	assert.Empty(g, g.excesses(), when)
}

// assertFlat checks that resource use does not grow, by comparing the peaks of the second and the last quarter. The
// figures rise and fall with each garbage collection, so the check applies only if each quarter includes one.
func (g *growth) assertFlat(samples []harness.Holdings) {
	quarter := len(samples) / 4
	if quarter == 0 {
		return
	}
	spansCollection := time.Duration(quarter)*buildEvery >= gcPeriod
	for _, figure := range []struct {
		name  string
		of    func(harness.Holdings) int
		slack int
	}{
		{"mounts", func(h harness.Holdings) int { return h.Mounts }, 2},
		{"threads", func(h harness.Holdings) int { return h.Threads }, 4},
		{"descriptors", func(h harness.Holdings) int { return h.Descriptors }, 8},
		{"KiB of anonymous memory", func(h harness.Holdings) int { return h.AnonymousKiB }, 8 << 10},
	} {
		var peaks [4]int
		for i, sample := range samples[len(samples)-4*quarter:] {
			peaks[i/quarter] = max(peaks[i/quarter], figure.of(sample))
		}
		g.Logf("peak of our %s, by quarter: %v", figure.name, peaks)
		if spansCollection {
			assert.LessOrEqual(g, peaks[3], peaks[1]*115/100+figure.slack, "our %s keep growing", figure.name)
		}
	}
}
