package doctor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/containerd/containerd/v2/plugins/snapshots/overlay/overlayutils"
	"github.com/moby/buildkit/util/appdefaults"
	"github.com/moby/sys/userns"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/lazyworker"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
)

// ProbeCommand is the hidden subcommand under which the binary must call [Probe].
const ProbeCommand = "probe-mounts"

const (
	fuseCheck      = "FUSE"
	namespaceCheck = "user namespaces"
	overlayCheck   = "overlayfs"
)

type probed struct{ FUSE, Overlayfs Check }

// Probe tries the daemon's own mounts in an empty directory, and writes what it finds.
func Probe(output io.Writer, dir string) error {
	logrus.SetOutput(io.Discard)
	found := probed{passed(fuseCheck, "it can be mounted"), passed(overlayCheck, "it works in "+filepath.Dir(dir))}
	if err := mountserver.Probe(dir); err != nil {
		found.FUSE = failed(fuseCheck, err, fuseRemedy(err))
	}
	err := overlayutils.Supported(dir)
	if err == nil {
		err = lazyworker.SupportsOverlays(dir)
	}
	if err != nil {
		found.Overlayfs = failed(overlayCheck, fmt.Errorf("in %s: %w", filepath.Dir(dir), err),
			"give the daemon a --root on ext4, xfs, btrfs or tmpfs (in a container, a volume); rootless, it needs Linux 5.11")
	}
	return json.NewEncoder(output).Encode(found)
}

func fuseRemedy(err error) string {
	switch _, cannotOpen := errors.AsType[*os.PathError](err); {
	case errors.Is(err, os.ErrNotExist):
		return "run `modprobe fuse` as root; give a container `--device /dev/fuse`"
	case cannotOpen:
		return "run `chmod 0666 /dev/fuse` as root; give a container `--device /dev/fuse`"
	default:
		return "allow mount(2): give a container `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`"
	}
}

func checkMounts(ctx context.Context, stateDir string) (namespaces, fuse, overlayfs Check) {
	untried := func(cause error, remedy string) (Check, Check) {
		return failed(fuseCheck, cause, remedy), failed(overlayCheck, cause, remedy)
	}
	isolation := &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	switch {
	case os.Geteuid() != 0:
		namespaces = passed(namespaceCheck, "this user can make one")
		isolation = &syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
		}
	case userns.RunningInUserNS():
		namespaces = passed(namespaceCheck, "this is one")
	default:
		namespaces = passed(namespaceCheck, "root needs none")
	}
	dir, err := os.MkdirTemp(nearestDirectory(stateDir), ".lazylayer-doctor-")
	if err != nil {
		fuse, overlayfs = untried(fmt.Errorf("not tried: %w", err), "name a state directory that this user can write with --root")
		return namespaces, fuse, overlayfs
	}
	defer os.RemoveAll(dir)

	probe := exec.CommandContext(ctx, "/proc/self/exe", ProbeCommand, dir)
	probe.SysProcAttr = isolation
	var found probed
	output, err := probe.Output()
	if err == nil {
		err = json.Unmarshal(output, &found)
	}
	if err != nil {
		namespaces = failed(namespaceCheck, fmt.Errorf("a process with mounts of its own cannot be started: %w", err), namespaceRemedy())
		found.FUSE, found.Overlayfs = untried(errors.New("not tried, for want of a namespace"), "see "+namespaceCheck)
	}
	return namespaces, found.FUSE, found.Overlayfs
}

func namespaceRemedy() string {
	if os.Geteuid() == 0 && !userns.RunningInUserNS() {
		return "give a container `--privileged`, or run rootless"
	}
	return "as root: sysctl user.max_user_namespaces=15000, and where they exist kernel.unprivileged_userns_clone=1 and " +
		"kernel.apparmor_restrict_unprivileged_userns=0; give a container `--security-opt seccomp=unconfined`"
}

// nearestDirectory returns the state directory, or else the one that it would be made in.
func nearestDirectory(stateDir string) string {
	if stateDir == "" {
		if stateDir = appdefaults.UserRoot(); os.Geteuid() == 0 && !userns.RunningInUserNS() {
			stateDir = appdefaults.Root
		}
	}
	for stateDir != filepath.Dir(stateDir) {
		if _, err := os.Stat(stateDir); err == nil {
			break
		}
		stateDir = filepath.Dir(stateDir)
	}
	return stateDir
}
