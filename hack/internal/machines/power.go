package main

import (
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// cutsPerDisk is how many cuts one state directory goes through. Each boot checks the project of the cut before, and
// the last checks them all.
const cutsPerDisk = 5

// daemonKind is a way to run the daemon. The disks take turns.
type daemonKind struct {
	name              string
	isRootful, isLazy bool
}

var daemonKinds = []daemonKind{
	{"rootless", false, true}, {"root", true, true}, {"rootless", false, true}, {"root", true, true}, {"root, without FUSE", true, false},
}

const layersAreNative = "every layer is a native directory"

// awaitSync ends once the daemon's journal lists nothing.
const awaitSync = "while grep -qsv ^boot " + harness.GuestDisk + "/*/state/*/lazylayer-journal-v1; do sleep 0.1; done"

// powerTest cuts the power of a machine while it builds, or while it does the idle work after a build.
type powerTest struct {
	*lab
	kernel harness.Kernel
	// buildTime and idleTime are how long the two phases take without a cut.
	buildTime, idleTime time.Duration
	moments             map[string]int
}

// attempt is a project whose build the power may have cut short.
type attempt struct {
	project
	stamp string
	// isSynced is set if the daemon had finished the build and emptied its journal, so that nothing may be missing.
	isSynced bool
}

func (l *lab) cutPower(first, count int) (failures error) {
	kernel, err := l.host.DebianKernel("bookworm")
	if err != nil {
		return err
	}
	t := &powerTest{lab: l, kernel: kernel, moments: map[string]int{}}
	if err := t.timePhases(); err != nil {
		return err
	}
	log.Printf("a build takes %.1f s, and the idle work after it %.1f s", t.buildTime.Seconds(), t.idleTime.Seconds())
	for cut := first; cut < first+count; cut += cutsPerDisk {
		if err := t.useDisk(cut, min(cutsPerDisk, first+count-cut)); err != nil {
			log.Print(err)
			failures = errors.Join(failures, fmt.Errorf("the disk of cut %d failed", cut))
		}
	}
	log.Printf("the cuts came: %v", t.moments)
	return failures
}

func (t *powerTest) withDaemon(kind daemonKind, use func(*harness.Machine, *harness.Daemon) error) error {
	return t.withMachine(t.kernel, func(machine *harness.Machine) error {
		if !kind.isLazy {
			if err := machine.Run("rm /dev/fuse"); err != nil {
				return err
			}
		}
		options := harness.DaemonOptions{Dir: harness.GuestDisk + "/daemon", Rootful: kind.isRootful, Env: []string{idleSoon}}
		daemon, err := machine.StartDaemon(options)
		if err != nil {
			return err
		}
		return use(machine, daemon)
	})
}

func (t *powerTest) timePhases() error {
	p, err := t.newProject("uncut")
	if err := errors.Join(err, harness.FormatDisk(t.disk())); err != nil {
		return err
	}
	return t.withDaemon(daemonKinds[0], func(machine *harness.Machine, daemon *harness.Daemon) error {
		work, err := p.work(daemon)
		if err != nil {
			return err
		}
		start := time.Now()
		err = machine.Await(p.isIdleWorkOver)
		t.buildTime, t.idleTime = work.Wall, time.Since(start)
		return err
	})
}

// useDisk takes a new disk through some cuts.
func (t *powerTest) useDisk(first, count int) error {
	if err := harness.FormatDisk(t.disk()); err != nil {
		return err
	}
	kind := daemonKinds[first/cutsPerDisk%len(daemonKinds)]
	var attempts []attempt
	for cut := first; cut < first+count; cut++ {
		p, err := t.newProject(fmt.Sprint("cut", cut))
		if err != nil {
			return err
		}
		err = t.withDaemon(kind, func(machine *harness.Machine, daemon *harness.Daemon) error {
			if len(attempts) > 0 {
				if err := attempts[len(attempts)-1].verify(machine, daemon, "after its cut"); err != nil {
					return err
				}
			}
			a, moment, err := t.workUntilCut(machine, daemon, p, rand.New(rand.NewPCG(uint64(cut), 0)), kind.isLazy)
			attempts = append(attempts, a)
			t.moments[moment]++
			log.Printf("cut %d, %s: %s", cut, kind.name, moment)
			return err
		})
		if err != nil {
			return err
		}
	}
	return t.withDaemon(kind, func(machine *harness.Machine, daemon *harness.Daemon) error {
		for i := range slices.Backward(attempts) {
			if err := attempts[i].verify(machine, daemon, "at the end"); err != nil {
				return err
			}
		}
		return nil
	})
}

// verify checks what a reboot has left of the attempt. That builds whatever is missing, which must last from then on.
func (a *attempt) verify(machine *harness.Machine, daemon *harness.Daemon, when string) (err error) {
	if a.isSynced {
		err = a.requireKept(daemon, when, a.stamp)
	} else {
		a.stamp, a.isSynced, err = a.check(daemon, when)
	}
	return errors.Join(err, machine.Run(awaitSync))
}

// workUntilCut builds a project, and cuts the power at a random moment of the build or of the idle work that follows.
func (t *powerTest) workUntilCut(machine *harness.Machine, daemon *harness.Daemon, p project, random *rand.Rand,
	isLazy bool,
) (_ attempt, moment string, _ error) {
	var isOff atomic.Bool
	cutWithin := func(limit time.Duration) *time.Timer {
		return time.AfterFunc(time.Duration(random.Float64()*float64(limit)), func() {
			isOff.Store(true)
			_ = machine.Kill()
		})
	}
	var timer *time.Timer
	phase := random.IntN(5)
	if phase < 2 || !isLazy {
		timer = cutWithin(t.buildTime * 9 / 8)
	}
	work, err := p.work(daemon)
	a := attempt{project: p, stamp: stampOf(work)}
	switch {
	case isOff.Load():
		return a, "during the build", nil
	case err != nil:
		return a, "the build failed by itself", err
	case timer == nil && phase < 4:
		timer = cutWithin(t.idleTime)
	}
	built := len(machine.Log())
	a.isSynced = machine.Run(awaitSync) == nil
	if timer == nil { // aim at the cache mount, which is the last and the shortest part of the idle work
		if err := machine.Await(func(log string) bool { return strings.Contains(log[built:], layersAreNative) }); err != nil {
			return a, "the idle work never ended", err
		}
		cutWithin(t.idleTime / 6)
	}
	_ = machine.Await(func(string) bool { return false }) // until the power is off
	switch after := machine.Log()[built:]; {
	case !a.isSynced:
		return a, "before the build was synced", nil
	case !isLazy || p.isIdleWorkOver(after):
		return a, "with no work left", nil
	case strings.Contains(after, layersAreNative):
		return a, "in the idle work on the cache mount", nil
	}
	return a, "before or in the idle work on layers", nil
}
