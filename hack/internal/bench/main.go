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
	"os/exec"
	"path/filepath"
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
	loopback = link{name: "loopback"}
	cloud    = link{"cloud", harness.Shape{RoundTrip: 20 * time.Millisecond, BitsPerSecond: 1e9}}
	// remote is the link between a client and a builder. The other links lead to a registry.
	remote = link{"remote", harness.Shape{RoundTrip: 100 * time.Millisecond, BitsPerSecond: 1e9}}
)

type options struct {
	scenarios  []scenario
	links      []link
	contenders []string // nil means the contenders that the targets need
	before     string
	runs       int
	base       string
	chart      string
	reuse      bool
	requests   bool
	json       bool
	trace      bool
}

func main() {
	log.SetFlags(0)
	o := options{scenarios: slices.DeleteFunc(slices.Clone(allScenarios), func(s scenario) bool { return s.isLong }), links: []link{cloud}}
	var contenders []string
	for _, s := range allScenarios {
		for _, c := range s.all() {
			if !slices.Contains(contenders, c.Name) {
				contenders = append(contenders, c.Name)
			}
		}
	}
	choiceFlag("workloads", "all but history-of-commits, matrix and retry", allScenarios, &o.scenarios, func(s scenario) string { return s.name })
	choiceFlag("links", cloud.name, []link{loopback, cloud}, &o.links, func(l link) string { return l.name })
	choiceFlag("contenders", "those that a target needs", contenders, &o.contenders, func(name string) string { return name })
	flag.IntVar(&o.runs, "runs", 3, "turns per workload, contender and link")
	flag.Func("before", "also time this earlier lazylayerd `binary`, in turn with the checkout's", func(path string) (err error) {
		if o.before, err = filepath.Abs(path); err == nil {
			_, err = exec.LookPath(o.before)
		}
		return err
	})
	flag.StringVar(&o.base, "base", "", "start the Go workloads from this `image`, such as golang:1.25, and not from the stand-in")
	flag.StringVar(&o.chart, "chart", "", "draw the results into this SVG `file`; with JSON reports as arguments, draw those and measure nothing")
	flag.BoolVar(&o.reuse, "reuse", false, "keep the caches of the last run, and skip the first builds")
	flag.BoolVar(&o.requests, "requests", false, "log the progress and every request of every timed build")
	flag.BoolVar(&o.json, "json", false, "print JSON, and not a table")
	flag.BoolVar(&o.trace, "trace", false, "compare nothing: show where BuildKit v0.27.0 spends its time on echo")
	flag.Parse()
	if flag.NArg() > 0 && o.chart == "" || o.runs < 1 {
		flag.Usage()
		os.Exit(2)
	}
	work := run
	if flag.NArg() > 0 {
		work = func(o options) error { return drawSaved(o.chart, flag.Args()) }
	}
	if err := work(o); err != nil {
		log.Fatal("bench: ", err)
	}
}

// choiceFlag sets *chosen to the items that the flag names.
func choiceFlag[T any](name, byDefault string, all []T, chosen *[]T, nameOf func(T) string) {
	var names []string
	for _, item := range all {
		names = append(names, nameOf(item))
	}
	flag.Func(name, "`list` out of "+strings.Join(names, ",")+" (default: "+byDefault+")", func(list string) error {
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
	in, err := newInputs(lab, dir, o.base)
	if err != nil {
		return err
	}
	defer in.server.Close()
	if o.trace {
		return traceOldStock(os.Stdout, in, o.runs)
	}

	results := newReport(o.runs)
	for _, s := range o.scenarios {
		// What was measured before a failure is still printed.
		if err = runScenario(s, in, o, results); err != nil {
			break
		}
	}
	if o.chart != "" {
		err = errors.Join(err, os.WriteFile(o.chart, results.chart(), 0o644))
	}
	if o.json {
		encoder := json.NewEncoder(os.Stdout)
		encoder.SetIndent("", "  ")
		return errors.Join(err, encoder.Encode(results))
	}
	return errors.Join(err, results.print(os.Stdout))
}
