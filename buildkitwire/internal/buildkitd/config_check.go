package buildkitd

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moby/buildkit/cmd/buildkitd/config"
)

const onlyOCIWorker = "lazylayerd has only the OCI worker"

var knownEntitlements = []string{"network.host", "security.insecure", "device"}

// checkConfig rejects settings that stock also rejects, and a configuration that disables the OCI worker.
// Each error names the setting.
func checkConfig(cfg *config.Config) error {
	switch oci := &cfg.Workers.OCI; {
	case !onByDefault(oci.Enabled):
		return errors.New("--oci-worker or worker.oci.enabled is false, but " + onlyOCIWorker)
	case oci.ProxySnapshotterPath == "" && oci.Snapshotter != stargzName && !slices.Contains(snapshotterNames, oci.Snapshotter):
		return fmt.Errorf("--oci-worker-snapshotter or worker.oci.snapshotter is %q, but lazylayerd has only %s; auto is lazy",
			oci.Snapshotter, strings.Join(snapshotterNames[1:], ", "))
	case oci.NoProcessSandbox && !oci.Rootless:
		return errors.New("--oci-worker-no-process-sandbox or worker.oci.noProcessSandbox needs a rootless worker")
	case (cfg.GRPC.TLS.Cert == "") != (cfg.GRPC.TLS.Key == ""):
		return errors.New("TLS needs both --tlscert and --tlskey (grpc.tls.cert and grpc.tls.key)")
	case cfg.System != nil && cfg.System.MaxRegistryConcurrency != nil && *cfg.System.MaxRegistryConcurrency < 1:
		return errors.New("system.maxRegistryConcurrency must be at least 1")
	}
	return nil
}

func checkEntitlement(name string) error {
	if !slices.Contains(knownEntitlements, name) {
		return fmt.Errorf("%q is none of %s", name, strings.Join(knownEntitlements, ", "))
	}
	return nil
}
