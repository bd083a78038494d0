// Package measure times the second build of a workload, for the demo and the
// benchmark, and checks each build's output.
package measure

import (
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"strings"
	"syscall"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// Workload is a Dockerfile whose last step changes with every build.
type Workload struct {
	// Dockerfile returns one whose last step prints the line.
	Dockerfile func(line string) string
	Flags      []string
	// UnchangedRuns counts the RUN steps before the last.
	UnchangedRuns int
}

// Sample is one timed build.
type Sample struct {
	Build, Start, Exit time.Duration
	// CPU is that of the client, and of the daemon from start to exit.
	CPU        time.Duration
	PeakMemory int64
	Traffic    harness.Traffic
	// Cache is the manifest that the build imported.
	Cache harness.Manifest
}

// Lab is a registry behind a link.
type Lab struct {
	Host     *harness.Host
	Registry *harness.Registry
	Link     *harness.Link
	// Address reaches the registry over the link.
	Address string

	warmDir string
}

// A cache's repository keeps the first build's export under firstTag, and every
// timed build starts with workingTag set back to it.
const (
	firstTag   = "first"
	workingTag = "cache"
)

// NewLab starts a registry on registryDir.
func NewLab(host *harness.Host, registryDir string) (*Lab, error) {
	registry, err := harness.StartRegistry(registryDir)
	if err != nil {
		return nil, err
	}
	lab := &Lab{Host: host, Registry: registry, Link: &harness.Link{}}
	if lab.Address, err = lab.Link.Relay(registry.Address); err != nil {
		return nil, errors.Join(err, lab.Close())
	}
	return lab, nil
}

// Close stops the registry and removes the warm contender's state.
func (l *Lab) Close() error {
	l.Link.Close()
	err := l.Registry.Stop()
	if l.warmDir != "" {
		err = errors.Join(err, l.Host.RemoveAll(l.warmDir))
	}
	return err
}

// Prepare compiles the contender and runs its first build, unless its cache is there.
func (l *Lab) Prepare(c Contender, w Workload) (err error) {
	log.Printf("%s: compiling (minutes, the first time)", c.Name)
	for _, program := range []harness.Program{harness.Buildctl, c.Program} {
		if _, err := l.Host.Path(program); err != nil {
			return err
		}
	}
	if c.Cache == "" {
		return nil
	}
	if _, err := l.Registry.Manifest(c.Cache, firstTag); err != nil {
		log.Printf("%s: first build, which fills the cache", c.Name)
		sample, _, err := l.build(c, w, harness.CacheFlags(l.ref(c, firstTag), c.Export+c.FirstExport))
		if err != nil {
			return err
		}
		log.Printf("%s: it took %.1f s", c.Name, sample.Build.Seconds())
	}
	if c.Warm {
		if l.warmDir, err = l.Host.TempDir(); err == nil {
			_, _, err = l.build(c, w, harness.ImportFlags(l.ref(c, firstTag)))
		}
	}
	return err
}

func (l *Lab) ref(c Contender, tag string) string { return l.Address + "/" + c.Cache + ":" + tag }

// Time runs one more build, on a freshly started daemon.
func (l *Lab) Time(c Contender, w Workload) (Sample, error) {
	var flags []string
	var cache harness.Manifest
	if c.Cache != "" {
		var err error
		if cache, err = l.Registry.Manifest(c.Cache, firstTag); err == nil {
			err = l.Registry.PutManifest(c.Cache, workingTag, cache.Manifest)
		}
		if err != nil {
			return Sample{}, err
		}
		flags = harness.CacheFlags(l.ref(c, workingTag), c.Export)
	}
	sample, build, err := l.build(c, w, flags)
	if err != nil {
		return sample, err
	}
	sample.Cache = cache
	if cached, _ := build.Runs(); c.Cache != "" && cached != w.UnchangedRuns {
		return sample, fmt.Errorf("%s took %d steps from its cache, and not %d:\n%s", c.Name, cached, w.UnchangedRuns, build.Progress)
	}
	if build.Extracted() == (c.Lazy || c.Warm) {
		return sample, fmt.Errorf("%s: extracting layers is %t, against expectation:\n%s", c.Name, build.Extracted(), build.Progress)
	}
	return sample, nil
}

func (l *Lab) build(c Contender, w Workload, flags []string) (sample Sample, build harness.Build, err error) {
	dir := l.warmDir
	if !c.Warm || dir == "" {
		if dir, err = l.Host.TempDir(); err != nil {
			return sample, build, err
		}
		defer func() { err = errors.Join(err, l.Host.RemoveAll(dir)) }()
	}
	syscall.Sync() // nobody pays for the writes of the contender before

	start := time.Now()
	daemon, err := l.Host.StartDaemon(harness.DaemonOptions{Program: c.Program, Dir: dir, Config: c.Config})
	if err != nil {
		return sample, build, err
	}
	sample.Start = time.Since(start)
	l.Link.TakeTraffic()
	line := "build " + strings.ToLower(rand.Text())
	build, err = daemon.Build(w.Dockerfile(line), append(flags, w.Flags...)...)
	sample.Build, sample.PeakMemory = build.Wall, daemon.PeakMemory()

	start = time.Now()
	err = errors.Join(err, daemon.Stop())
	sample.Exit, sample.Traffic = time.Since(start), l.Link.TakeTraffic()
	sample.CPU = build.CPU + harness.CPUTime(daemon.State())
	if err == nil && !build.Printed(line) {
		err = fmt.Errorf("the last step did not print %q:\n%s", line, build.Progress)
	}
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s", c.Name, err, daemon.Log())
	}
	return sample, build, err
}

// CacheSize is the size of a cache's distinct layers.
func CacheSize(cache harness.Manifest) (total int64) {
	seen := map[digest.Digest]bool{}
	for _, layer := range cache.Layers {
		if !seen[layer.Digest] {
			seen[layer.Digest] = true
			total += layer.Size
		}
	}
	return total
}
