package doctor

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/moby/sys/userns"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
)

// These are the roles in which the probe re-executes this binary. The probe serves the mount, so it could deadlock if
// it waited for an exec from that mount. A separate launcher process does the exec instead.
const (
	launcherRole = "launch"
	programRole  = "say"
	greeting     = "ran"
)

func runAs(output io.Writer, role, argument string) (err error) {
	if role == launcherRole {
		failure := syscall.Exec(argument, []string{"lazylayerd", ProbeCommand, programRole, greeting}, nil)
		errno, _ := errors.AsType[syscall.Errno](failure)
		argument = strconv.Itoa(int(errno))
	}
	_, err = io.WriteString(output, argument)
	return err
}

// checkProgram runs the daemon's own probe. It then runs a copy of this binary in the same way as a step's program:
// from a FUSE layer under overlayfs.
func checkProgram(dir string) Check {
	if err := mountclient.ProbeOverlay(context.Background(), filepath.Join(dir, "server")); err != nil {
		const remedy = "use a kernel that can, which is Linux 5.1 or later and not gVisor; until then layers are extracted"
		return failed(programCheck, err, orConfinement(err, remedy))
	}
	layer, err := layerOfThisProgram(filepath.Join(dir, "layer.tar"))
	if err != nil {
		return failed(programCheck, fmt.Errorf("not tried: %w", err), "make room for a copy of lazylayerd in the state directory")
	}
	defer layer.Close()
	if err := runThroughMounts(dir, layer); err != nil {
		return failed(programCheck, err, orConfinement(err, "set LAZYLAYER_LAZY=off on this host"))
	}
	return passed(programCheck, "one ran from overlayfs on FUSE")
}

func runThroughMounts(dir string, layer *fs.Layer) error {
	lower, upper, work, merged := dir+"/lower", dir+"/upper", dir+"/work", dir+"/merged"
	for _, made := range []string{lower, upper, work, merged} {
		if err := os.Mkdir(made, 0o700); err != nil {
			return err
		}
	}
	tree, err := fs.Stack(nil, layer)
	if err != nil {
		return err
	}
	server, err := fs.Mount(lower, tree, fs.MountOptions{HonorPrivileges: true})
	if err != nil {
		return err
	}
	defer server.Unmount() //nolint:errcheck // the namespace ends with this process

	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", lower, upper, work)
	if userns.RunningInUserNS() {
		options += ",userxattr"
	}
	if err := unix.Mount("overlay", merged, "overlay", 0, options); err != nil {
		return fmt.Errorf("mounting overlayfs on FUSE: %w", err)
	}
	defer os.RemoveAll(work)                    // its mode would keep a user outside the namespace from removing it
	defer unix.Unmount(merged, unix.MNT_DETACH) //nolint:errcheck // as above
	output, err := exec.Command("/proc/self/exe", ProbeCommand, launcherRole, filepath.Join(merged, "program")).CombinedOutput()
	if errno, notNumber := strconv.Atoi(string(output)); notNumber == nil {
		err = syscall.Errno(errno)
	} else if string(output) != greeting {
		err = fmt.Errorf("it printed %.200q (%v)", strings.TrimSpace(string(output)), err) //nolint:errorlint // it may be nil
	}
	if err != nil {
		return fmt.Errorf("running a program from overlayfs on FUSE: %w", err)
	}
	return nil
}

func layerOfThisProgram(path string) (*fs.Layer, error) {
	program, err := os.Open("/proc/self/exe")
	if err != nil {
		return nil, err
	}
	defer program.Close()
	info, err := program.Stat()
	if err != nil {
		return nil, err
	}
	file, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	archive := tar.NewWriter(file)
	err = archive.WriteHeader(&tar.Header{Name: "program", Mode: 0o755, Size: info.Size()})
	if err == nil {
		_, err = io.Copy(archive, program)
	}
	if err := errors.Join(err, archive.Close()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return fs.ReopenLayer("doctor", "", file)
}
