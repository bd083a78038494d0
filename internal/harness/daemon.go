package harness

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"
)

// DaemonOptions says which daemon to start, and how.
type DaemonOptions struct {
	Program Program
	// Dir is the daemon's home directory and holds its state. Create it with Host.TempDir.
	Dir    string
	Flags  []string
	Config string // the text of buildkitd.toml
	Env    []string
	// Wrapper is a command that runs inside the daemon's namespaces, with the daemon's command line appended.
	Wrapper []string
	// Rootful runs the daemon as this process's user, in a mount namespace of its own.
	Rootful bool
	// Snapshotter runs a stock daemon behind `lazylayerd snapshotter`.
	Snapshotter bool
}

// Daemon is a running buildkitd, ours or stock.
type Daemon struct {
	*Process
	// StateDir is the daemon's --root.
	StateDir string
	Address  string
	// SnapshotterDir is the --root of the standalone snapshotter, if the daemon uses one.
	SnapshotterDir string
	// Env is the environment for the daemon's clients.
	Env []string
	// Patience is the timeout for one build. Zero means no timeout.
	Patience time.Duration

	buildctl string
}

// StartDaemon starts a daemon and waits until it answers.
func (h *Host) StartDaemon(options DaemonOptions) (*Daemon, error) {
	program, programErr := h.Path(options.Program)
	buildctl, buildctlErr := h.Path(Buildctl)
	configFile := filepath.Join(options.Dir, "buildkitd.toml")
	if err := errors.Join(programErr, buildctlErr, os.WriteFile(configFile, []byte(options.Config), 0o644)); err != nil {
		return nil, err
	}
	socket := filepath.Join(options.Dir, "sock")
	d := &Daemon{
		StateDir: filepath.Join(options.Dir, "state"), Address: "unix://" + socket, buildctl: buildctl,
		Env: []string{"HOME=" + filepath.Join(options.Dir, "client"), searchPath()},
	}
	line := []string{program}
	if options.Program.ImportPath == Lazylayerd.ImportPath {
		line = append(line, "buildkitd")
	}
	if options.Snapshotter {
		ours, err := h.Path(Lazylayerd)
		if err != nil {
			return nil, err
		}
		d.SnapshotterDir = filepath.Join(options.Dir, "snapshotter")
		proxy := d.SnapshotterDir + ".sock"
		line = []string{
			ours, "snapshotter", "--address", proxy, "--root", d.SnapshotterDir, "--config", configFile, "--",
			program, "--oci-worker-snapshotter=stargz", "--oci-worker-proxy-snapshotter-path=" + proxy,
		}
	}
	line = slices.Concat(options.Wrapper, line)
	line = append(line, "--root", d.StateDir, "--addr", d.Address, "--config", configFile, "--otel-socket-path", filepath.Join(options.Dir, "otel"))
	line = append(line, options.Flags...)

	command := h.Command(append([]string{"rootlesskit"}, line...)...)
	if options.Rootful {
		command = exec.Command("unshare", append([]string{"--mount"}, line...)...)
		command.Env = []string{searchPath()}
	}
	command.Env = slices.Concat(command.Env, []string{"HOME=" + options.Dir, "XDG_RUNTIME_DIR=" + options.Dir}, options.Env)
	var err error
	if d.Process, err = StartProcess(command, func(*Process) bool { return SpeaksGRPC(socket) }); err != nil {
		return nil, fmt.Errorf("starting %s: %w", options.Program.name, err)
	}
	return d, nil
}

// SpeaksGRPC reports whether the server on the socket sends its first frame within a second.
// A successful connection is not enough, because buildkitd listens before it has finished starting.
func SpeaksGRPC(socket string) bool {
	connection, err := net.Dial("unix", socket)
	if err != nil {
		return false
	}
	defer connection.Close()
	_ = connection.SetDeadline(time.Now().Add(time.Second))
	_, err = connection.Read(make([]byte, 1))
	return err == nil
}

// Buildctl returns a stock buildctl command that connects to the daemon.
func (d *Daemon) Buildctl(arguments ...string) *exec.Cmd {
	command := exec.Command(d.buildctl, append([]string{"--addr", d.Address}, arguments...)...)
	command.Env = d.Env
	return command
}
