package measure

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// Build runs a workload once, on a daemon of its own.
func (l *Lab) Build(c Contender, w Workload, flags ...string) (Sample, error) {
	return l.Run(c, func(daemon *harness.Daemon) (harness.Build, error) { return l.shipped(daemon, c, w, flags) })
}

// Run starts a daemon, calls use, and stops the daemon. It measures the daemon and the build that use returns.
func (l *Lab) Run(c Contender, use func(*harness.Daemon) (harness.Build, error)) (sample Sample, err error) {
	if err := l.compile(c); err != nil {
		return sample, err
	}
	dir := l.warmDirs[c.Name]
	if dir == "" {
		if dir, err = l.Host.TempDir(); err != nil {
			return sample, err
		}
		defer func() { err = errors.Join(err, l.Host.RemoveAll(dir)) }()
	}
	syscall.Sync() // keep the previous contender's writes out of this measurement

	start := time.Now()
	daemon, err := l.Host.StartDaemon(harness.DaemonOptions{Program: c.Program, Dir: dir, Config: c.Config, Snapshotter: c.Snapshotter, Wrapper: c.Wrapper})
	if err != nil {
		return sample, err
	}
	sample.Start = time.Since(start)
	l.Link.TakeTraffic()
	build, err := use(daemon)
	sample.Build, sample.PeakMemory, sample.Progress = build.Wall, daemon.PeakMemory(), build.Progress
	_, sample.StepsRun = build.Runs()

	start = time.Now()
	err = errors.Join(err, daemon.Stop())
	sample.Exit, sample.Traffic = time.Since(start), l.Link.TakeTraffic()
	sample.CPU = build.CPU + harness.CPUTime(daemon.State())
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s", c.Name, err, daemon.Log())
	}
	return sample, err
}

func (l *Lab) compile(c Contender) error {
	defer time.AfterFunc(10*time.Second, func() { log.Printf("%s: compiling (minutes, the first time)", c.Name) }).Stop()
	_, clientErr := l.Host.Path(harness.Buildctl)
	_, daemonErr := l.Host.Path(c.Program)
	if c.Snapshotter && daemonErr == nil {
		_, daemonErr = l.Host.Path(harness.Lazylayerd)
	}
	return errors.Join(clientErr, daemonErr)
}

var answerLine = regexp.MustCompile(`(?m)^#\d+ \d+\.\d+ answer (.+)$`)

var newLine = regexp.MustCompile(`build [a-z0-9]{26}`)

// lineOf returns the line that NewLine put into a build's Dockerfile.
func lineOf(build harness.Build) string { return newLine.FindString(build.Dockerfile) }

// NewLine returns the workload's Dockerfile with a line that no build has printed.
func (w Workload) NewLine() (dockerfile, line string) {
	line = "build " + strings.ToLower(rand.Text())
	return strings.NewReplacer("{line}", line, "{between}", "").Replace(w.Dockerfile), line
}

// build builds a workload with a new line.
func (l *Lab) build(daemon *harness.Daemon, w Workload, flags []string) (_ harness.Build, line string, _ error) {
	dockerfile, line := w.NewLine()
	if w.Checkout != nil {
		context, err := writeCheckout(filepath.Dir(daemon.StateDir), w.Checkout(line))
		if err != nil {
			return harness.Build{}, line, err
		}
		flags = slices.Concat(flags, []string{"--local", "context=" + context})
	}
	build, err := daemon.Build(dockerfile, slices.Concat(flags, w.Flags)...)
	return build, line, err
}

// Checked builds a workload with a new line, and checks what the last step printed.
func (l *Lab) Checked(daemon *harness.Daemon, w Workload, flags ...string) (harness.Build, error) {
	build, line, err := l.build(daemon, w, flags)
	if err != nil {
		return build, err
	}
	match := answerLine.FindStringSubmatch(build.Progress)
	if !build.Printed(line) || w.Answers && match == nil {
		return build, fmt.Errorf("the last step did not print %q, or no answer:\n%s", line, build.Progress)
	}
	if w.Answers {
		if l.answers[w.Name] = cmp.Or(l.answers[w.Name], match[1]); l.answers[w.Name] != match[1] {
			return build, fmt.Errorf("the answer is %q, and was %q in earlier builds", match[1], l.answers[w.Name])
		}
	}
	return build, nil
}

// writeCheckout replaces the checkout in home, and returns its path. A runner uses the same path for every job.
func writeCheckout(home string, files map[string]string) (string, error) {
	dir := filepath.Join(home, "checkout")
	err := os.RemoveAll(dir)
	for name, text := range files {
		path := filepath.Join(dir, name)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
	}
	return dir, err
}
