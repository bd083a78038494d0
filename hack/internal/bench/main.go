// Command bench times lazylayerd against unmodified BuildKit.
// docs/performance.md describes the method.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

type link struct {
	name  string
	shape harness.Shape
}

var (
	allLinks      = []link{{name: "loopback"}, {"cloud", harness.Shape{RoundTrip: 20 * time.Millisecond, BitsPerSecond: 1e9}}}
	allContenders = []measure.Contender{
		measure.Lazylayer, measure.Stock, measure.OldStock, measure.Stargz, measure.StargzOnDemand, measure.Recompute, measure.Warm,
	}
)

type options struct {
	links      []link
	contenders []measure.Contender
	runs       int
	base       string
	reuse      bool
	requests   bool
	json       bool
}

func main() {
	log.SetFlags(0)
	o := options{links: allLinks, contenders: allContenders}
	choiceFlag("links", &o.links, func(l link) string { return l.name })
	choiceFlag("contenders", &o.contenders, func(c measure.Contender) string { return c.Name })
	flag.IntVar(&o.runs, "runs", 5, "timed builds per contender and link")
	flag.StringVar(&o.base, "base", "", "start from this `image`, such as golang:1.25, and not from the stand-in")
	flag.BoolVar(&o.reuse, "reuse", false, "keep the caches of the last run, and skip the first builds")
	flag.BoolVar(&o.requests, "requests", false, "log every request of every timed build")
	flag.BoolVar(&o.json, "json", false, "print JSON, and not a table")
	flag.Parse()
	if flag.NArg() > 0 || o.runs < 1 {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(o); err != nil {
		log.Fatal("bench: ", err)
	}
}

// choiceFlag narrows *chosen to the items that the flag names.
func choiceFlag[T any](name string, chosen *[]T, nameOf func(T) string) {
	all := *chosen
	var names []string
	for _, item := range all {
		names = append(names, nameOf(item))
	}
	flag.Func(name, "`list` out of "+strings.Join(names, ",")+" (default: all)", func(list string) error {
		*chosen = nil
		for wanted := range strings.SplitSeq(list, ",") {
			i := slices.Index(names, wanted)
			if i < 0 {
				return fmt.Errorf("there is no %q", wanted)
			}
			*chosen = append(*chosen, all[i])
		}
		return nil
	})
}

func run(o options) (err error) {
	host, err := harness.NewHost()
	if err != nil {
		return err
	}
	dir := filepath.Join(host.WorkDir, "bench")
	registryDir := filepath.Join(dir, "registry")
	if !o.reuse {
		if err := os.RemoveAll(registryDir); err != nil {
			return err
		}
	}
	lab, err := measure.NewLab(host, registryDir)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lab.Close()) }()
	base := o.base
	if base == "" {
		base = lab.Address + "/base"
		if _, err := lab.Registry.Manifest("base", "latest"); err != nil {
			if err := pushStandIn(lab.Registry, "base", filepath.Join(dir, "base")); err != nil {
				return err
			}
		}
	}
	workload, stop, err := echoWorkload(lab, base, dir)
	if err != nil {
		return err
	}
	defer stop()
	for _, contender := range o.contenders {
		if err := lab.Prepare(contender, workload); err != nil {
			return err
		}
	}
	debug.FreeOSMemory() // the base image's tars; the relay must not collect them during a timed build

	results := newReport(o.runs)
	for _, link := range o.links {
		samples, err := takeTurns(lab, link, workload, o)
		if err != nil {
			return err
		}
		results.add("echo", link.name, o.contenders, samples)
	}
	if o.json {
		encoder := json.NewEncoder(os.Stdout)
		encoder.SetIndent("", "  ")
		return encoder.Encode(results)
	}
	return results.print(os.Stdout)
}

// takeTurns returns each contender's samples. A different one opens each round.
func takeTurns(lab *measure.Lab, link link, workload measure.Workload, o options) ([][]measure.Sample, error) {
	lab.Link.SetShape(link.shape)
	samples := make([][]measure.Sample, len(o.contenders))
	for round := range o.runs {
		for turn := range o.contenders {
			i := (round + turn) % len(o.contenders)
			sample, err := lab.Time(o.contenders[i], workload)
			if err != nil {
				return nil, err
			}
			samples[i] = append(samples[i], sample)
			log.Printf("%s %d/%d: %s %.3f s", link.name, round+1, o.runs, o.contenders[i].Name, sample.Build.Seconds())
			if o.requests {
				logRequests(sample.Traffic.Requests)
			}
		}
	}
	return samples, nil
}

func logRequests(requests []harness.Request) {
	for _, r := range requests {
		log.Printf("  %4d ms  %-4s %.50s %s", r.Time.Sub(requests[0].Time).Milliseconds(), r.Method, r.URI, r.Range)
	}
}
