package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/google/pprof/profile"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// traceOldStock shows where BuildKit v0.27.0 spends a cache hit, on loopback.
func traceOldStock(out io.Writer, in *inputs, runs int) error {
	workload, err := in.echo()
	if err != nil {
		return err
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	usual, err := compareSettings(table, in.lab, workload, runs)
	if err == nil {
		err = traceOneBuild(table, in.lab, workload, usual)
	}
	return errors.Join(err, table.Flush())
}

// compareSettings returns how long the build takes at level 1.
func compareSettings(out io.Writer, lab *measure.Lab, workload measure.Workload, runs int) (time.Duration, error) {
	variant := func(name, export, firstExport string) measure.Contender {
		c := measure.OldStock
		c.Name, c.Cache, c.Export, c.FirstExport = name, c.Cache+"-"+name, "compression=zstd,"+export, firstExport
		return c
	}
	recompute := measure.OldStock
	recompute.Name, recompute.Cache = "recompute", ""
	contenders := []measure.Contender{
		variant("level-1", "compression-level=1", ""),
		variant("level-19", "compression-level=19", ""),
		variant("level-1-forced", "compression-level=1", ",force-compression=true"),
		recompute,
	}
	for _, c := range contenders {
		if err := lab.Prepare(c, workload); err != nil {
			return 0, err
		}
	}
	samples, err := takeTurns(scenario{contenders: contenders}, runs, func(c measure.Contender, _ time.Duration) (measure.Sample, error) { return lab.Time(c, workload, 0) })
	if err != nil {
		return 0, err
	}
	fmt.Fprintln(out, "cache\tbuild s\trange s\tcores busy\tdown MB")
	for _, c := range contenders {
		x := summarize(samples[c.Name])
		fmt.Fprintf(out, "%s\t%.1f\t%.1f-%.1f\t%.2f\t%.0f\n", c.Name, x.Seconds, x.AllSeconds[0], x.AllSeconds[len(x.AllSeconds)-1], x.CPUSeconds/x.Seconds, x.BytesDown/1e6)
	}
	return samples[contenders[0].Name][0].Build, nil
}

func traceOneBuild(out io.Writer, lab *measure.Lab, workload measure.Workload, usual time.Duration) error {
	debugAddress, err := harness.FreeAddress()
	if err != nil {
		return err
	}
	c := measure.OldStock
	c.Cache += "-level-1"
	c.Config += fmt.Sprintf("[grpc]\ndebugAddress = %q\n", debugAddress)
	flags, _, err := lab.CacheFlags(c, workload)
	if err != nil {
		return err
	}
	var cpu *profile.Profile
	var start time.Time
	var build harness.Build
	if _, err = lab.Run(c, func(daemon *harness.Daemon) (_ harness.Build, err error) {
		var profiling errgroup.Group
		profiling.Go(func() (err error) {
			cpu, err = profileCPU(debugAddress, 2*usual)
			return err
		})
		dockerfile, _ := workload.NewLine()
		start = time.Now()
		build, err = daemon.Build(dockerfile, append(append(flags, workload.Flags...), "--progress=rawjson")...)
		return build, errors.Join(err, profiling.Wait())
	}); err != nil {
		return err
	}
	fmt.Fprintf(out, "\nOne traced build of %.1f s:\n\n", build.Wall.Seconds())
	if err := printTimeline(out, build.Progress, start); err != nil {
		return err
	}
	printCPU(out, cpu)
	return nil
}

func profileCPU(debugAddress string, duration time.Duration) (*profile.Profile, error) {
	response, err := http.Get(fmt.Sprintf("http://%s/debug/pprof/profile?seconds=%.0f", debugAddress, duration.Seconds()))
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return profile.Parse(response.Body)
}

// activities classifies profile samples. A sample belongs to the first entry that matches any frame of its stack.
var activities = []struct {
	name   string
	frames []string
}{
	{"hashing", []string{"/sha256."}},
	{"decompressing gzip", []string{"/flate.", "/gzip."}},
	{"decompressing zstd", []string{"/zstd."}},
	{"creating files", []string{"/archive.", "/diff/apply."}},
	{"downloading", []string{"/contentutil.", "/remotes", "net/http."}},
	{"the rest", []string{""}},
}

func printCPU(out io.Writer, cpu *profile.Profile) {
	spent := map[string]time.Duration{}
	var total time.Duration
	for _, sample := range cpu.Sample {
		nanoseconds := time.Duration(sample.Value[len(sample.Value)-1])
		spent[activityOf(sample)] += nanoseconds
		total += nanoseconds
	}
	fmt.Fprintln(out, "\nthe daemon\tCPU s\tshare")
	for _, activity := range activities {
		fmt.Fprintf(out, "%s\t%.1f\t%.0f%%\n", activity.name, spent[activity.name].Seconds(), 100*spent[activity.name].Seconds()/total.Seconds())
	}
}

func activityOf(sample *profile.Sample) string {
	var stack strings.Builder
	for _, location := range sample.Location {
		for _, line := range location.Line {
			stack.WriteString(line.Function.Name + "\n")
		}
	}
	for _, activity := range activities {
		for _, frame := range activity.frames {
			if strings.Contains(stack.String(), frame) {
				return activity.name
			}
		}
	}
	return ""
}
