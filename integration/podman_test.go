package integration

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

const acceptAnything = `{"default":[{"type":"insecureAcceptAnything"}]}`

// podman returns the output of a podmanScript.
func podman(t *testing.T, dir, script string, arguments ...string) (string, error) {
	output, err := podmanScript(t, dir, script, arguments...).CombinedOutput()
	return string(output), err
}

// podmanScript runs in a user namespace, with podman as $0 and partial pulls on.
func podmanScript(t *testing.T, dir, script string, arguments ...string) *exec.Cmd {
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
	// The home directory's is the only place for signatures that podman can be told of.
	registries := dir + "/.config/containers/registries.d"
	require.NoError(t, os.MkdirAll(registries, 0o755))
	require.NoError(t, os.Chown(dir+"/.config", host.UID, host.GID))
	require.NoError(t, os.WriteFile(registries+"/default.yaml", []byte("default-docker:\n  lookaside: file://"+dir+"/signatures\n"), 0o644))
	command := host.Command(append([]string{"rootlesskit", "sh", "-ec", `pull() { "$0" --log-level=debug pull --tls-verify=false --signature-policy "$HOME/policy.json" "$@"; }; ` + script, tool(t, "podman")}, arguments...)...)
	command.Env = slices.Concat(command.Env, onlyLoopback, []string{
		"HOME=" + dir, "XDG_RUNTIME_DIR=" + dir, "TMPDIR=" + dir, "CONTAINERS_CONF=" + dir + "/containers.conf",
		"CONTAINERS_STORAGE_CONF=" + dir + "/storage.conf", "CONTAINERS_REGISTRIES_CONF=" + dir + "/registries.conf",
		// As under `podman unshare`. It would take itself for root, and want cgroups.
		"_CONTAINERS_USERNS_CONFIGURED=done", fmt.Sprint("_CONTAINERS_ROOTLESS_UID=", host.UID), fmt.Sprint("_CONTAINERS_ROOTLESS_GID=", host.GID),
	})
	return command
}
