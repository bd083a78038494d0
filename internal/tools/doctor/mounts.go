package doctor

import (
	"cmp"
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

	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// ProbeCommand is the hidden subcommand under which the binary must call [Probe].
const ProbeCommand = "probe-mounts"

const (
	fuseCheck      = "FUSE"
	namespaceCheck = "user namespaces"
	overlayCheck   = "overlayfs"
	programCheck   = "programs"
)

type probed struct{ FUSE, Overlayfs, Programs Check }

func untried(cause error, remedy string) probed {
	return probed{failed(fuseCheck, cause, remedy), failed(overlayCheck, cause, remedy), failed(programCheck, cause, remedy)}
}

// Probe takes the arguments of [ProbeCommand]. Given an empty directory, it tries the mounts that the daemon would
// make there, and writes its findings to output.
func Probe(output io.Writer, arguments []string) error {
	if len(arguments) > 1 {
		return runAs(output, arguments[0], arguments[1])
	}
	dir := arguments[0]
	logrus.SetOutput(io.Discard)
	stateDir := filepath.Dir(dir)
	found := probed{FUSE: passed(fuseCheck, "it can be mounted"), Overlayfs: passed(overlayCheck, "it works in "+stateDir)}
	if err := mountclient.Probe(dir); err != nil {
		found.FUSE = failed(fuseCheck, err, fuseRemedy(err))
	}
	err := overlayutils.Supported(dir)
	if err == nil {
		err = snapshot.SupportsOverlays(dir)
	}
	if err != nil {
		const remedy = "give the daemon a --root on ext4, xfs, btrfs or tmpfs (in a container, a volume); " +
			"rootless, it needs Linux 5.11, and 6.6 on tmpfs"
		found.Overlayfs = failed(overlayCheck, fmt.Errorf("in %s: %w", stateDir, err), orConfinement(err, remedy))
	}
	if !found.FUSE.OK || !found.Overlayfs.OK {
		found.Programs = failed(programCheck, errors.New("not tried, for want of FUSE or overlayfs"), "see those")
	} else {
		found.Programs = checkProgram(dir)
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
		return orConfinement(err, "make /dev/fuse the character device 10:229, and let the daemon call mount(2)")
	}
}

func checkMounts(ctx context.Context, stateDir string) (namespaces Check, found probed) {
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
		const remedy = "name a state directory that this user can write with --root"
		return namespaces, untried(fmt.Errorf("not tried: %w", err), remedy)
	}
	defer os.RemoveAll(dir)

	probe := exec.CommandContext(ctx, "/proc/self/exe", ProbeCommand, dir)
	probe.SysProcAttr = isolation
	output, err := probe.Output()
	if err == nil {
		err = json.Unmarshal(output, &found)
	}
	if err != nil {
		namespaces = failed(namespaceCheck, fmt.Errorf("a process with mounts of its own cannot be started: %w", err),
			orConfinement(err, namespaceRemedy()))
		found = untried(errors.New("not tried, for want of a namespace"), "see "+namespaceCheck)
	}
	return namespaces, found
}

func namespaceRemedy() string {
	if isRealRoot() {
		return "give a container `--privileged`, or run rootless"
	}
	return "as root: sysctl user.max_user_namespaces=15000, and where it exists kernel.unprivileged_userns_clone=1"
}

// nearestDirectory returns the state directory if it exists, and otherwise its nearest existing ancestor.
func nearestDirectory(stateDir string) string {
	if isRealRoot() {
		stateDir = cmp.Or(stateDir, appdefaults.Root)
	}
	stateDir = cmp.Or(stateDir, appdefaults.UserRoot())
	for stateDir != filepath.Dir(stateDir) {
		if _, err := os.Stat(stateDir); err == nil {
			break
		}
		stateDir = filepath.Dir(stateDir)
	}
	return stateDir
}
