// Command machines tests lazylayerd in virtual machines: on several of Debian's kernels, and through power cuts.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func main() {
	log.SetFlags(log.Ltime)
	suites := flag.String("kernels", "", "run builds on the kernels of this `list` of Debian suites, such as bullseye,bookworm")
	cuts := flag.Int("cuts", 0, "cut the power this many times")
	firstCut := flag.Int("first-cut", 0, "the number of the first cut, which seeds its moment and chooses its daemon")
	flag.Parse()
	if flag.NArg() > 0 || *suites == "" && *cuts == 0 {
		flag.Usage()
		os.Exit(2)
	}
	err := withLab(func(l *lab) (failures error) {
		for suite := range strings.FieldsFuncSeq(*suites, func(r rune) bool { return r == ',' }) {
			failures = errors.Join(failures, l.testKernel(suite))
		}
		if *cuts > 0 {
			failures = errors.Join(failures, l.cutPower(*firstCut, *cuts))
		}
		return failures
	})
	if err != nil {
		log.Fatal("machines: ", err)
	}
}

// lab is what the machines need of this host.
type lab struct {
	host     *harness.Host
	registry *harness.Registry
	dir      string
}

func withLab(use func(*lab) error) (err error) {
	l := &lab{}
	if l.host, err = harness.NewHost(); err != nil {
		return err
	}
	if l.dir, err = l.host.TempDir(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.host.RemoveAll(l.dir)) }()
	if l.registry, err = harness.StartRegistry(filepath.Join(l.dir, "registry")); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.registry.Stop()) }()
	return use(l)
}

func (l *lab) disk() string { return filepath.Join(l.dir, "disk") }

// withMachine boots the lab's disk, and cuts the power once use has returned. An error includes the machine's console.
func (l *lab) withMachine(kernel harness.Kernel, use func(*harness.Machine) error) error {
	machine, err := l.host.StartMachine(kernel, l.disk(), l.registry)
	if err != nil {
		return err
	}
	err = use(machine)
	_ = machine.Kill() // it may be off already
	if err != nil {
		return fmt.Errorf("%w\nThe machine's console:\n%s", err, machine.Log())
	}
	return nil
}

// buildOnHost builds on a fresh daemon outside the machines.
func (l *lab) buildOnHost(dockerfile string, flags ...string) (_ harness.Build, err error) {
	dir, err := l.host.TempDir()
	if err != nil {
		return harness.Build{}, err
	}
	defer func() { err = errors.Join(err, l.host.RemoveAll(dir)) }()
	daemon, err := l.host.StartDaemon(harness.DaemonOptions{Program: harness.Lazylayerd, Dir: dir})
	if err != nil {
		return harness.Build{}, err
	}
	defer func() { err = errors.Join(err, daemon.Stop()) }()
	return daemon.Build(dockerfile, flags...)
}
