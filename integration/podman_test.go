package integration

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const acceptAnything = `{"default":[{"type":"insecureAcceptAnything"}]}`

// podman runs a podmanScript and returns its output.
func podman(t *testing.T, dir, script string, arguments ...string) (string, error) {
	output, err := podmanScript(t, dir, script, arguments...).CombinedOutput()
	return string(output), err
}

// podmanScript returns a command that runs a script in a user namespace, with podman as $0.
func podmanScript(t *testing.T, dir, script string, arguments ...string) *exec.Cmd {
	command := host.Command(append([]string{"rootlesskit", "sh", "-ec", `pull() { "$0" --log-level=debug pull --tls-verify=false --signature-policy "$HOME/policy.json" "$@"; }; ` + script, tool(t, "podman")}, arguments...)...)
	command.Env = slices.Concat(command.Env, configurePodman(t, dir), []string{
		// Set these as `podman unshare` does. Otherwise podman would assume that it is real root, and require cgroups.
		"_CONTAINERS_USERNS_CONFIGURED=done", fmt.Sprint("_CONTAINERS_ROOTLESS_UID=", host.UID), fmt.Sprint("_CONTAINERS_ROOTLESS_GID=", host.GID),
	})
	return command
}

// configurePodman keeps all of podman's files in dir and enables partial pulls. It returns podman's environment.
func configurePodman(t *testing.T, dir string) []string {
	for name, text := range map[string]string{
		"policy.json": acceptAnything, "registries.conf": "",
		"containers.conf": fmt.Sprintf("[engine]\ncgroup_manager = 'cgroupfs'\nevents_logger = 'none'\nlock_type = 'file'\nruntime = 'runc'\nconmon_path = [%q]\n"+
			"helper_binaries_dir = [%[2]q]\ntmp_dir = '%[3]s/tmp'\n[network]\nnetwork_config_dir = '%[3]s/networks'\n",
			tool(t, "conmon"), filepath.Join(tool(t, "podman"), "../../lib/podman"), dir),
		"storage.conf": fmt.Sprintf("[storage]\ndriver = 'overlay'\ngraphroot = '%[1]s/graph'\nrunroot = '%[1]s/run'\n"+
			"[storage.options.pull_options]\nenable_partial_images = 'true'\n", dir),
	} {
		require.NoError(t, os.WriteFile(dir+"/"+name, []byte(text), 0o644))
	}
	// podman can be told where to look for signatures only through registries.d in the home directory.
	registries := dir + "/.config/containers/registries.d"
	require.NoError(t, os.MkdirAll(registries, 0o755))
	require.NoError(t, os.Chown(dir+"/.config", host.UID, host.GID))
	require.NoError(t, os.WriteFile(registries+"/default.yaml", []byte("default-docker:\n  lookaside: file://"+dir+"/signatures\n"), 0o644))
	return append([]string{
		"HOME=" + dir, "XDG_RUNTIME_DIR=" + dir, "TMPDIR=" + dir, "CONTAINERS_CONF=" + dir + "/containers.conf",
		"CONTAINERS_STORAGE_CONF=" + dir + "/storage.conf", "CONTAINERS_REGISTRIES_CONF=" + dir + "/registries.conf",
	}, onlyLoopback...)
}

// startEngine runs podman as root to serve Docker's API, and returns its address. podman trusts the given certificate.
func (s *scene) startEngine(certificate string) string {
	if os.Geteuid() != 0 && os.Getenv("CI") == "" {
		s.Skip("a rootful container needs root")
	}
	dir := tempDir(s.T)
	socket := dir + "/docker.sock"
	// Run podman in new namespaces, so that its containers and mounts end with it.
	// The script mounts tmpfs because podman keeps some state under /run and /var/lib regardless of its configuration.
	const script = `for dir in /run /var/lib /dev/shm; do mount -t tmpfs none $dir; done; exec "$@"`
	command := exec.Command("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "catatonit", "--", "sh", "-ec", script, "sh",
		tool(s.T, "podman"), "system", "service", "--time=0", "unix://"+socket)
	command.Env = append(configurePodman(s.T, dir), "SSL_CERT_FILE="+certificate, "PATH="+os.Getenv("PATH"))
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	// podman's service has no flag for the policy file.
	require.NoError(s, os.Link(dir+"/policy.json", dir+"/.config/containers/policy.json"))
	engine := must(harness.StartProcess(command, func(*harness.Process) bool {
		_, err := os.Stat(socket)
		return err == nil
	}))(s.T)
	s.Cleanup(func() {
		if require.NoError(s, engine.Kill()); s.Failed() {
			s.Log(engine.Log())
		}
	})
	return "unix://" + socket
}
