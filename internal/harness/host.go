// Package harness runs the real programs that tests, the demo and the benchmark
// need: daemons as a non-root user in a user namespace, Debian's registry, and a
// relay that shapes and counts their traffic. All of it stays on loopback.
//
// A daemon's files belong to subordinate IDs: remove them with [Host.RemoveAll].
package harness

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

// testUser is the user that runs daemons when the harness itself runs as root. hack/setup.sh creates the user.
const testUser = "lazylayer-test"

// Host is the machine that the harness runs on. NewHost has checked that it can run rootless builds.
type Host struct {
	// WorkDir keeps programs and inputs between runs, where User can read them.
	WorkDir string
	// Checkout is the root of the repository.
	Checkout string
	User     string
	UID, GID int

	programs sync.Map
}

// NewHost checks the requirements for rootless builds. If one is missing, the error says how to fix that.
func NewHost() (*Host, error) {
	for _, program := range []string{"runc", "rootlesskit", "newuidmap", "docker-registry", "busybox", "zstd", "setpriv", "unshare"} {
		if _, err := exec.LookPath(program); err != nil {
			return nil, fmt.Errorf("%s is not installed: hack/test, hack/demo and hack/bench each install it", program)
		}
	}
	account, err := user.Current()
	if os.Geteuid() == 0 {
		account, err = user.Lookup(testUser)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: hack/test, hack/demo and hack/bench each add it", err)
	}
	h := &Host{User: account.Username, WorkDir: os.Getenv("LAZYLAYER_WORK")}
	h.UID, _ = strconv.Atoi(account.Uid)
	h.GID, _ = strconv.Atoi(account.Gid)
	if h.WorkDir == "" {
		h.WorkDir = fmt.Sprintf("/var/tmp/lazylayer-%d", os.Geteuid())
	}
	if err := makeOwnDirectory(h.WorkDir); err != nil {
		return nil, err
	}
	module, err := Output(exec.Command("go", "env", "GOMOD"))
	if err != nil {
		return nil, err
	}
	h.Checkout = filepath.Dir(strings.TrimSpace(module))
	if _, err := Output(h.Command("rootlesskit", "sh", "-c", "exec 3<>/dev/fuse")); err != nil {
		return nil, fmt.Errorf("%s cannot open /dev/fuse in a user namespace: %w", h.User, err)
	}
	return h, nil
}

// makeOwnDirectory creates dir.
// It refuses a directory that belongs to someone else, because any user can create one under /var/tmp.
func makeOwnDirectory(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	info, err := os.Lstat(dir)
	if err != nil {
		return err
	}
	if !info.IsDir() || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		return fmt.Errorf("%s is not this user's directory: set LAZYLAYER_WORK", dir)
	}
	return os.Chmod(dir, 0o755)
}

// openFUSE gives the user a /dev/fuse in a private mount namespace, because the host's device may be restricted to
// root. $0 is a directory that gets a private tmpfs for the new device node.
const openFUSE = `mount -t tmpfs none "$0" && mknod -m 0666 "$0/fuse" c 10 229 && mount --bind "$0/fuse" /dev/fuse && exec "$@"`

// Command returns a command that runs as the non-root user, with a usable /dev/fuse.
func (h *Host) Command(arguments ...string) *exec.Cmd {
	if os.Geteuid() == 0 {
		node := filepath.Join(h.WorkDir, "dev")
		_ = os.MkdirAll(node, 0o755) // if this fails, the mount reports the error
		arguments = append([]string{
			"unshare", "--mount", "sh", "-c", openFUSE, node,
			"setpriv", "--reuid", strconv.Itoa(h.UID), "--regid", strconv.Itoa(h.GID), "--clear-groups", "--pdeathsig", "KILL", "--",
		}, arguments...)
	}
	command := exec.Command(arguments[0], arguments[1:]...)
	command.Dir = "/"
	command.Env = []string{searchPath(), "USER=" + h.User, "HOME=/nonexistent"}
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return command
}

func searchPath() string { return "PATH=" + os.Getenv("PATH") + ":/usr/sbin:/sbin" }

// TempDir creates a directory that belongs to the non-root user. The path is short because it must hold unix sockets.
func (h *Host) TempDir() (string, error) {
	dir, err := os.MkdirTemp(h.WorkDir, "t")
	if err != nil {
		return "", err
	}
	return dir, errors.Join(os.Chown(dir, h.UID, h.GID), os.Chmod(dir, 0o755))
}

// RemoveAll removes dir, including files that belong to the user's subordinate IDs.
func (h *Host) RemoveAll(dir string) error {
	if os.Geteuid() == 0 {
		return os.RemoveAll(dir)
	}
	_, err := Output(h.Command("rootlesskit", "rm", "-rf", dir))
	return err
}

// Output runs a command and returns its standard output. On failure, the error includes its standard error.
func Output(command *exec.Cmd) (string, error) {
	var stderr bytes.Buffer
	command.Stderr = &stderr
	stdout, err := command.Output()
	if err != nil {
		err = fmt.Errorf("%.300s: %w: %s", strings.Join(command.Args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(stdout), err
}
