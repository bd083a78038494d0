package buildkitd

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/moby/buildkit/cmd/buildkitd/config"
)

var (
	errNoContainerdWorker = errors.New("lazylayerd has only the OCI worker")
	knownEntitlements     = []string{"network.host", "security.insecure", "device"}
)

// checkConfig refuses, by name, what this daemon cannot honour.
func checkConfig(cfg *config.Config) error {
	oci, containerd := &cfg.Workers.OCI, &cfg.Workers.Containerd
	switch {
	case oci.Enabled != nil && !*oci.Enabled:
		return fmt.Errorf("--oci-worker or worker.oci.enabled is false, but %w", errNoContainerdWorker)
	case containerd.Enabled != nil && *containerd.Enabled:
		return fmt.Errorf("--containerd-worker or worker.containerd.enabled is true, but %w", errNoContainerdWorker)
	case containerd.Enabled == nil && firstKeySet(reflect.ValueOf(*containerd)) != "":
		return fmt.Errorf("worker.containerd.%s is set, but %w: remove it, or set worker.containerd.enabled = false",
			firstKeySet(reflect.ValueOf(*containerd)), errNoContainerdWorker)
	case oci.StargzSnapshotterConfig != nil:
		return errors.New("worker.oci.stargzSnapshotter is set, but lazylayerd does not contain that snapshotter: remove it")
	case oci.ProxySnapshotterPath == "" && !slices.Contains(snapshotterNames, oci.Snapshotter):
		return fmt.Errorf("--oci-worker-snapshotter or worker.oci.snapshotter is %q, but lazylayerd has only %s; auto is lazy",
			oci.Snapshotter, strings.Join(snapshotterNames[1:], ", "))
	case oci.NoProcessSandbox && !oci.Rootless:
		return errors.New("--oci-worker-no-process-sandbox or worker.oci.noProcessSandbox needs a rootless worker")
	case cfg.GRPC.SecurityDescriptor != "":
		return errors.New("grpc.securityDescriptor applies only to Windows")
	case (cfg.GRPC.TLS.Cert == "") != (cfg.GRPC.TLS.Key == "") || cfg.GRPC.TLS.CA != "" && cfg.GRPC.TLS.Cert == "":
		return errors.New("TLS needs both --tlscert and --tlskey (grpc.tls.cert and grpc.tls.key)")
	case cfg.System != nil && cfg.System.MaxRegistryConcurrency != nil && *cfg.System.MaxRegistryConcurrency < 1:
		return errors.New("system.maxRegistryConcurrency must be at least 1")
	}
	for _, name := range cfg.Entitlements {
		if !slices.Contains(knownEntitlements, name) {
			return fmt.Errorf("--allow-insecure-entitlement or insecure-entitlements has %q, which is none of %s", name, strings.Join(knownEntitlements, ", "))
		}
	}
	return nil
}

// firstKeySet returns the TOML key of a section's first field that has a value.
func firstKeySet(section reflect.Value) string {
	for field, value := range section.Fields() {
		if value.IsZero() {
			continue
		}
		if field.Anonymous {
			return firstKeySet(value)
		}
		key, _, _ := strings.Cut(field.Tag.Get("toml"), ",")
		return key
	}
	return ""
}
