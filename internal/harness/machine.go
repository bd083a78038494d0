package harness

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	// GuestDisk is where a Machine mounts its disk.
	GuestDisk = "/mnt"
	// GuestRegistry is the address at which a Machine reaches its registry. It can reach nothing else.
	GuestRegistry = "10.0.2.100:5000"

	guestPort  = "1234"
	guestReady = "the machine is ready"
	// guestPatience is long, because the machine is emulated.
	guestPatience = 3 * time.Minute
)

// Machine is a virtual machine that sees this host's files outside /tmp, read-only, and has one ext4 disk. Its log is its
// console. Kill cuts its power: what its kernel has not yet sent to the disk is lost.
type Machine struct {
	*Process
	host    *Host
	dir     string
	address string // forwards to the daemon's port

	mu       sync.Mutex
	console  io.Writer
	commands int
}

// FormatDisk creates a file with an empty ext4 filesystem.
func FormatDisk(path string) error {
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	_, err := Output(exec.Command("mkfs.ext4", "-q", "-E", "lazy_itable_init=0", path, "1G"))
	return err
}

// StartMachine boots a kernel on a disk from FormatDisk. The disk's directory also gets the files of clients.
func (h *Host) StartMachine(kernel Kernel, disk string, registry *Registry) (*Machine, error) {
	address, err := FreeAddress()
	if err != nil {
		return nil, err
	}
	m := &Machine{host: h, dir: filepath.Dir(disk), address: address}
	network := fmt.Sprintf("user,model=virtio-net-pci,restrict=on,hostfwd=tcp:%s-:%s,guestfwd=tcp:%s-cmd:busybox nc %s",
		address, guestPort, GuestRegistry, strings.Replace(registry.Address, ":", " ", 1))
	// Always emulate. Inside another virtual machine, /dev/kvm may open and yet be unable to boot Debian's kernels.
	command := exec.Command("qemu-system-x86_64", "-accel", "tcg", "-m", "2G", "-nodefaults", "-display", "none", "-no-reboot",
		"-serial", "stdio", "-kernel", kernel.image, "-initrd", kernel.initramfs,
		"-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests",
		"-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
		"-drive", "if=virtio,format=raw,cache=unsafe,file="+disk, "-nic", network)
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if m.console, err = command.StdinPipe(); err != nil {
		return nil, err
	}
	if m.Process, err = StartProcess(command, func(p *Process) bool { return strings.Contains(p.Log(), guestReady) }); err != nil {
		return nil, fmt.Errorf("starting a virtual machine: %w", err)
	}
	if err := m.Run("export " + searchPath()); err != nil {
		return nil, errors.Join(err, m.Kill())
	}
	return m, nil
}

// Run runs one line in the machine's shell, as root.
func (m *Machine) Run(line string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.commands++
	if _, err := fmt.Fprintf(m.console, "%s\necho command %d ended with $?.\n", line, m.commands); err != nil {
		return err
	}
	ended := regexp.MustCompile(fmt.Sprintf(`command %d ended with (\d+)\.`, m.commands))
	if err := m.Await(ended.MatchString); err != nil {
		return fmt.Errorf("%s: %w", line, err)
	}
	if status := ended.FindStringSubmatch(m.Log())[1]; status != "0" {
		return fmt.Errorf("%s: exit status %s", line, status)
	}
	return nil
}

// Await waits until the machine's log satisfies isDone.
func (m *Machine) Await(isDone func(log string) bool) error {
	for timeout := time.After(guestPatience); !isDone(m.Log()); {
		select {
		case <-time.After(10 * time.Millisecond):
		case <-m.exited:
			return errors.New("the machine is off")
		case <-timeout:
			return ErrOutOfPatience
		}
	}
	return nil
}

// asRoot returns the start of a command line that runs as root, or as the root of the non-root user's namespace.
func (m *Machine) asRoot(isRootful bool) string {
	if isRootful {
		return "unshare --mount --propagation shared"
	}
	return fmt.Sprintf("setpriv --reuid %d --regid %d --clear-groups env USER=%s rootlesskit", m.host.UID, m.host.GID, m.host.User)
}

// RunTests runs some tests of a binary whose TestMain is [MainWithMounts].
func (m *Machine) RunTests(binary, pattern string, isRootful bool) error {
	return m.Run(fmt.Sprintf("%s=1 %s %s -test.v -test.run %s", insideVariable, m.asRoot(isRootful), binary, pattern))
}

// StartDaemon starts lazylayerd in the machine, and returns it with a client on this host. options.Dir is a directory
// under GuestDisk, and only Env, Flags and Rootful count besides. One daemon can run at a time.
func (m *Machine) StartDaemon(options DaemonOptions) (*Daemon, error) {
	program, programErr := m.host.Path(Lazylayerd)
	buildctl, buildctlErr := m.host.Path(Buildctl)
	if err := errors.Join(programErr, buildctlErr); err != nil {
		return nil, err
	}
	const serving, ended = "running server on", "the daemon has ended"
	before := len(m.Log())
	// cat keeps the log plain, which on a terminal has colours.
	err := m.Run(fmt.Sprintf(`mkdir -p %[1]s && chown %[2]d %[1]s && printf '[registry."%[3]s"]\nhttp = true\n' > /run/buildkitd.toml && `+
		`{ { HOME=/run XDG_RUNTIME_DIR=/run %[4]s %[5]s sh -c 'echo $$ > /run/pid; exec "$0" "$@"' %[6]s buildkitd --root %[1]s/state `+
		`--addr tcp://:%[7]s --config /run/buildkitd.toml --otel-socket-path /run/otel %[8]s 2>&1 | cat; echo %[9]s; } & }`,
		options.Dir, m.host.UID, GuestRegistry, strings.Join(options.Env, " "), m.asRoot(options.Rootful), program,
		guestPort, strings.Join(options.Flags, " "), ended))
	if err == nil {
		err = m.Await(func(log string) bool {
			return strings.Contains(log[before:], serving) || strings.Contains(log[before:], ended)
		})
	}
	if err != nil || strings.Contains(m.Log()[before:], ended) {
		return nil, errors.Join(errors.New("the daemon did not start"), err)
	}
	// StateDir only tells Build where to put its context.
	return &Daemon{
		Process: m.Process, StateDir: filepath.Join(m.dir, "state"), Address: "tcp://" + m.address, buildctl: buildctl, Patience: guestPatience,
		Env: []string{"HOME=" + filepath.Join(m.dir, "client"), searchPath()},
	}, nil
}

// StopDaemon ends the daemon, and clears what it leaves in memory.
func (m *Machine) StopDaemon() error {
	return m.Run("kill $(cat /run/pid) && wait && rm -rf /run/pid /run/otel /run/runc")
}
