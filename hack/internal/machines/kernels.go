package main

import (
	"errors"
	"fmt"
	"log"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// stackedOverlay mounts an overlay on one of the step's own directories.
const stackedOverlay = "RUN --security=insecure . /functions; mkdir /m; " +
	"mount -t overlay -o lowerdir=/stored:/root overlay /m; whole /m\n"

var lazyMountLine = regexp.MustCompile(`cache mount .* starts from .* mounted lazily`)

// testKernel runs a few builds on the kernel of a Debian suite, as root and rootless.
func (l *lab) testKernel(suite string) error {
	kernel, err := l.host.DebianKernel(suite)
	if err != nil {
		return err
	}
	serverTests := filepath.Join(l.dir, "server-tests")
	compile := exec.Command("go", "test", "-c", "-vet=off", "-o", serverTests, "./internal/mountd/client")
	compile.Dir = l.host.Checkout
	if _, err := harness.Output(compile); err != nil {
		return err
	}
	if err := harness.FormatDisk(l.disk()); err != nil {
		return err
	}
	return l.withMachine(kernel, func(machine *harness.Machine) error {
		if err := machine.Run("echo release $(uname -r)"); err != nil {
			return err
		}
		_, release, _ := strings.Cut(machine.Log(), "release ")
		release, _, _ = strings.Cut(release, "\n")
		for _, mode := range []string{"root", "rootless"} {
			isRootful := mode == "root"
			isLazy := isRootful || !strings.HasPrefix(release, "5.10.") // rootless overlayfs needs 5.11
			err := l.buildOnKernel(machine, suite+"-"+mode, isRootful, isLazy)
			if err == nil && isLazy {
				err = machine.RunTests(serverTests, "HungServer", isRootful)
			}
			if err != nil {
				return fmt.Errorf("on Linux %s, %s: %w", release, mode, err)
			}
			log.Printf("Linux %s, %s: passed; lazy: %t", release, mode, isLazy)
		}
		return nil
	})
}

func (l *lab) buildOnKernel(machine *harness.Machine, name string, isRootful, isLazy bool) error {
	p, err := l.newProject(name)
	if err != nil {
		return err
	}
	options := harness.DaemonOptions{
		Dir: harness.GuestDisk + "/" + name, Rootful: isRootful, Env: []string{"LAZYLAYER_TEST_DELAY=1h"},
		Flags: []string{"--allow-insecure-entitlement", "security.insecure"},
	}
	daemon, err := machine.StartDaemon(options)
	if err != nil {
		return err
	}
	work, err := p.work(daemon, harness.ExportFlags(p.cache(harness.GuestRegistry), chunkedWithMounts)...)
	if err != nil {
		return err
	}
	hasLazyMount := lazyMountLine.MatchString(work.Progress)
	if cached, _ := work.Runs(); cached != 1 || work.Extracted() == isLazy || hasLazyMount != isLazy {
		return fmt.Errorf("want one hit, and lazy: %t:\n%s", isLazy, work.Progress)
	}
	if err := p.requireKept(daemon, "at once", stampOf(work)); err != nil {
		return err
	}
	if isLazy {
		flags := append(p.flags(harness.GuestRegistry), "--allow", "security.insecure")
		if _, err := daemon.Build(p.cachedSteps(harness.GuestRegistry)+stackedOverlay, flags...); err != nil {
			return err
		}
	}

	// Another builder gets what this kernel exported.
	elsewhere, err := l.buildOnHost(p.checkingDockerfile(l.registry.Address, "elsewhere"), p.flags(l.registry.Address)...)
	if err != nil || stampOf(elsewhere) != stampOf(work) || !elsewhere.Printed("the mount has its writes") {
		return errors.Join(fmt.Errorf("the export lacks the step or the mount's writes:\n%s", elsewhere.Progress), err)
	}

	if err := machine.StopDaemon(); err != nil {
		return err
	}
	options.Env = []string{idleSoon}
	if daemon, err = machine.StartDaemon(options); err != nil {
		return err
	}
	if isLazy {
		if err := machine.Await(p.isIdleWorkOver); err != nil {
			return fmt.Errorf("waiting for idle work: %w", err)
		}
	}
	return errors.Join(p.requireKept(daemon, "after a restart and idle work", stampOf(work)), machine.StopDaemon())
}

// requireKept checks that everything is whole, and that nothing of the build that printed wantStamp is missing.
func (p project) requireKept(daemon *harness.Daemon, when, wantStamp string) error {
	stamp, hasWritten, err := p.check(daemon, when)
	if err == nil && (stamp != wantStamp || !hasWritten) {
		err = fmt.Errorf("lost a result: the step is a hit: %t, the mount has its writes: %t", stamp == wantStamp, hasWritten)
	}
	if err != nil {
		return fmt.Errorf("%s, %s: %w", p.name, when, err)
	}
	return nil
}
