// Package measure times the second build of a workload, for the demo and the benchmark, and checks each build's
// output.
//
// Anything else that runs on the machine at the same time affects the figures.
package measure

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// Workload is a Dockerfile whose last step changes with every build.
type Workload struct {
	Name string
	// SharesCacheWith names another workload that differs only in the last step.
	SharesCacheWith string
	// Dockerfile must have a last step that prints "{line}", which is replaced by a new line of text for each build.
	Dockerfile string
	// Between replaces "{between}" in the builds that are not timed. It simulates the time that passes between two
	// commits.
	Between string
	// Contexts, if there are any, are directories that TimeSeries builds one after another.
	Contexts []string
	// Checkout, if set, returns the files of a build's context. They are written anew for each build, so all have new
	// times. The line that the last step prints can then be in one of them, and not in the Dockerfile.
	Checkout func(line string) map[string]string
	// FailingCheckout, if set, replaces Checkout in a job's first build, and makes a step exit with 1.
	FailingCheckout func(line string) map[string]string
	// Jobs, if there are any, are what TimeJobs builds with one cache name.
	Jobs  []Workload
	Flags []string
	// UnchangedRuns counts the RUN steps before the last.
	UnchangedRuns int
	// Answers is set if the last step also prints "answer …", which must be
	// the same in every build.
	Answers bool
	// Output is where the timed build sends its image. If Output is nil, the build writes no image.
	Output Output
	// Ships is set if every build pushes a gzip image to one repository. The line must then be in the image's files and
	// config, and no step need print it.
	Ships bool
}

// Sample is one timed build.
type Sample struct {
	Build, Start, Exit time.Duration
	// Steps is the duration of the preceding build, if only an export is timed.
	Steps time.Duration
	// CPU is the CPU time of the client, plus that of the daemon from start to exit.
	CPU        time.Duration
	PeakMemory int64
	Traffic    harness.Traffic
	Progress   string
	// Cache is the manifest that the build imported, or that a timed export wrote.
	Cache harness.Manifest
	// StepsRun counts the RUN steps that were not cached.
	StepsRun int
	// SentOfMounts is the size of the blobs that the build added to that cache's mounts.
	SentOfMounts int64
	// RecordBlobs counts the blobs that the export of a build record fetched from the builder.
	RecordBlobs int
}

// Lab is the benchmark's environment: a registry behind a simulated link, and a second registry to push to.
type Lab struct {
	Host     *harness.Host
	Registry *harness.Registry
	Link     *harness.Link
	// Address reaches the registry over the link.
	Address string

	second        *harness.Registry
	secondAddress string
	localCaches   string
	gitHub        *gitHub

	warmDirs map[string]string // by contender
	answers  map[string]string // by workload
}

// A cache's repository keeps the first build's export under firstTag. Before every timed build, workingTag is reset
// to that export, or to the second build's export for a profiled contender.
const (
	firstTag   = "first"
	workingTag = "cache"
)

// NewLab starts the registries on registryDir.
func NewLab(host *harness.Host, registryDir string) (*Lab, error) {
	registry, err := harness.StartRegistry(registryDir)
	if err != nil {
		return nil, err
	}
	lab := &Lab{Host: host, Registry: registry, Link: &harness.Link{}, warmDirs: map[string]string{}, answers: map[string]string{}}
	if lab.localCaches, err = host.TempDir(); err != nil {
		return nil, errors.Join(err, registry.Stop())
	}
	if lab.second, err = harness.StartRegistry(filepath.Join(registryDir, "second")); err != nil {
		return nil, errors.Join(err, registry.Stop())
	}
	if lab.Address, err = lab.Link.Relay(registry.Address); err == nil {
		lab.secondAddress, err = lab.Link.Relay(lab.second.Address)
	}
	if err == nil {
		lab.gitHub, err = startGitHub(lab.Link, lab.localCaches)
	}
	if err != nil {
		return nil, errors.Join(err, lab.Close())
	}
	return lab, nil
}

// Close stops the registries and removes the warm contenders' state and the local caches.
func (l *Lab) Close() error {
	if l.Link.Close(); l.gitHub != nil {
		l.gitHub.server.Close()
	}
	return errors.Join(l.Registry.Stop(), l.second.Stop(), l.ForgetWarmStates(), l.Host.RemoveAll(l.localCaches))
}

// ForgetWarmStates removes the warm contenders' state, to prepare the lab for another workload.
func (l *Lab) ForgetWarmStates() (err error) {
	for _, dir := range l.warmDirs {
		err = errors.Join(err, l.Host.RemoveAll(dir))
	}
	clear(l.warmDirs)
	return err
}

func repository(c Contender, w Workload) string {
	return cmp.Or(w.SharesCacheWith, w.Name) + "-" + c.Cache
}

// Ref names a tag of the contender's cache, over the link.
func (l *Lab) Ref(c Contender, w Workload, tag string) string {
	return l.Address + "/" + repository(c, w) + ":" + tag
}

// Prepare runs the builds that come before the contender's timed one.
func (l *Lab) Prepare(c Contender, w Workload) (err error) {
	switch w = w.untimed(); {
	case c.Cache == "" && c.Warm:
		log.Printf("%s: first build of %s, which fills the state", c.Name, w.Name)
		if l.warmDirs[c.Name], err = l.Host.TempDir(); err == nil {
			_, err = l.Build(c, w)
		}
		return err
	case c.Cache == "":
		return nil
	case c.OnGitHub:
		_, err = l.fillGitHub(c, w)
		return err
	}
	if _, err := l.Registry.Manifest(repository(c, w), firstTag); err != nil {
		if err := l.fillCache(c, w); err != nil {
			return err
		}
	}
	switch _, missing := l.Registry.Manifest(repository(c, w), c.Name); {
	case c.Profiled && missing != nil:
		_, err = l.Build(c, w, append(harness.ImportFlags(l.Ref(c, w, firstTag)), harness.ExportFlags(l.Ref(c, w, c.Name), c.Export)...)...)
	case c.LocalImport != "":
		_, err = l.Build(c, w, append(harness.ImportFlags(l.Ref(c, w, firstTag)), "--export-cache", "type=local,mode=max,dest="+l.localCache(c, w)+","+c.Export)...)
	case c.Warm:
		if l.warmDirs[c.Name], err = l.Host.TempDir(); err == nil {
			_, err = l.Run(c, func(daemon *harness.Daemon) (harness.Build, error) { return l.warmUp(daemon, c, w) })
		}
	}
	return err
}

func (l *Lab) localCache(c Contender, w Workload) string {
	return filepath.Join(l.localCaches, repository(c, w))
}

func (l *Lab) fillCache(c Contender, w Workload) error {
	if c.ConvertedFrom == nil {
		log.Printf("%s: first build of %s, which fills the cache", c.Name, w.Name)
		_, err := l.Build(c, w, harness.CacheFlags(l.Ref(c, w, firstTag), c.Export+c.FirstExport)...)
		return err
	}
	program, err := l.Host.Path(harness.Lazylayerd)
	if err := errors.Join(err, l.Prepare(*c.ConvertedFrom, w)); err != nil {
		return err
	}
	start := time.Now()
	_, err = harness.Output(exec.Command(program, "convert", "--compression-level=1", l.Ref(*c.ConvertedFrom, w, firstTag), l.Ref(c, w, firstTag)))
	log.Printf("%s: converting %s's cache took %.1f s", c.Name, c.ConvertedFrom.Name, time.Since(start).Seconds())
	return err
}

// warmUp runs a build, and returns once every cached layer is extracted.
func (l *Lab) warmUp(daemon *harness.Daemon, c Contender, w Workload) (harness.Build, error) {
	build, err := l.shipped(daemon, c, w, harness.ImportFlags(l.Ref(c, w, firstTag)))
	if err == nil && c.Lazy {
		err = daemon.AwaitLog("every layer is a native directory", 1, 5*time.Minute)
	}
	return build, err
}

// CacheFlags resets the contender's cache, and returns the flags of a timed build.
func (l *Lab) CacheFlags(c Contender, w Workload) (flags []string, cache harness.Manifest, err error) {
	if c.Cache == "" {
		return nil, cache, nil
	}
	if c.LocalImport != "" {
		return []string{"--import-cache", c.LocalImport + ",src=" + l.localCache(c, w)}, cache, nil
	}
	if c.OnGitHub {
		entries := l.gitHub.filled[repository(c, w)]
		return l.gitHub.flagsOn(entries, c), layersOf(entries), nil
	}
	from := firstTag
	if c.Profiled {
		from = c.Name
	}
	if cache, err = l.Registry.Manifest(repository(c, w), from); err == nil {
		err = l.Registry.PutManifest(repository(c, w), workingTag, cache.Manifest)
	}
	return harness.CacheFlags(l.Ref(c, w, workingTag), c.Export), cache, err
}

// Time runs one more build, on a freshly started daemon. patience is the build's timeout, and zero means none.
func (l *Lab) Time(c Contender, w Workload, patience time.Duration) (Sample, error) {
	flags, cache, err := l.CacheFlags(c, w)
	if err != nil {
		return Sample{}, err
	}
	if c.Warm && w.Between != "" {
		if _, err := l.Build(c, w.untimed()); err != nil {
			return Sample{}, err
		}
	}
	sample, err := l.Run(c, func(daemon *harness.Daemon) (harness.Build, error) {
		daemon.Patience = patience
		build, err := l.shipped(daemon, c, w, flags)
		if cached, _ := build.Runs(); err == nil && (c.Cache != "" || c.Warm) && cached != w.UnchangedRuns {
			err = fmt.Errorf("it took %d steps from its cache, and not %d:\n%s", cached, w.UnchangedRuns, build.Progress)
		}
		if err == nil && build.Extracted() == (c.Lazy || c.Warm) {
			err = fmt.Errorf("extracting layers is %t, against expectation:\n%s", build.Extracted(), build.Progress)
		}
		return build, err
	})
	if sample.Cache = cache; err == nil && MountBytes(cache, harness.Manifest{}) > 0 {
		exported, err := l.Registry.Manifest(repository(c, w), workingTag)
		if err == nil && MountBytes(exported, harness.Manifest{}) == 0 {
			err = errors.New("the build exported no cache mounts")
		}
		if err == nil && !w.Ships && !strings.Contains(sample.Progress, "mounted lazily") {
			err = fmt.Errorf("%s restored no cache mount lazily:\n%s", c.Name, sample.Progress)
		}
		sample.SentOfMounts = MountBytes(exported, cache)
		return sample, err
	}
	return sample, err
}

// shipped is like Checked, but also writes and checks the workload's output.
func (l *Lab) shipped(daemon *harness.Daemon, c Contender, w Workload, flags []string) (harness.Build, error) {
	if w.Ships {
		return l.ship(daemon, c, w, flags)
	} else if w.Output == nil {
		return l.Checked(daemon, w, flags...)
	}
	output, check := w.Output(l, repository(c, w), filepath.Dir(daemon.StateDir))
	build, err := l.Checked(daemon, w, append(flags, "--output", output)...)
	if err == nil {
		err = check(lineOf(build))
	}
	return build, err
}

// TimeFirst runs a first build, which finds no cache and exports one to an empty repository.
func (l *Lab) TimeFirst(c Contender, w Workload, _ time.Duration) (Sample, error) {
	if c.OnGitHub {
		return l.fillGitHub(c, w)
	}
	c.Cache += "-" + strings.ToLower(rand.Text())
	sample, err := l.Build(c, w, harness.CacheFlags(l.Ref(c, w, firstTag), c.Export+c.FirstExport)...)
	if err == nil {
		sample.Cache, err = l.Registry.Manifest(repository(c, w), firstTag)
	}
	return sample, err
}

// TimeExport runs a first build, and then times its export to an empty repository.
func (l *Lab) TimeExport(c Contender, w Workload, _ time.Duration) (Sample, error) {
	c.Cache += "-" + strings.ToLower(rand.Text())
	var steps harness.Build
	var before time.Duration
	sample, err := l.Run(c, func(daemon *harness.Daemon) (export harness.Build, err error) {
		if steps, err = l.Checked(daemon, w); err != nil {
			return steps, err
		}
		syscall.Sync()
		l.Link.TakeTraffic()
		before = daemon.CPUSoFar()
		flags := slices.Concat(w.Flags, harness.ExportFlags(l.Ref(c, w, firstTag), c.Export+c.FirstExport))
		export, err = daemon.Build(steps.Dockerfile, flags...)
		if _, executed := export.Runs(); err == nil && executed > 0 {
			err = fmt.Errorf("the export ran %d steps again:\n%s", executed, export.Progress)
		}
		return export, err
	})
	if err == nil {
		sample.Steps, sample.CPU = steps.Wall, sample.CPU-before
		sample.Cache, err = l.Registry.Manifest(repository(c, w), firstTag)
	}
	return sample, err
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
