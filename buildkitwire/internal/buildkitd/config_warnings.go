package buildkitd

import (
	"reflect"
	"slices"
	"strings"

	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/sirupsen/logrus"
)

// Warnings lists the settings that stock accepts but that have no effect in lazylayerd.
// The warnings are collected and logged later, because the same settings configure the logger.
type Warnings []string

func (w *Warnings) ignored(setting, why string) {
	*w = append(*w, setting+" is ignored: "+why)
}

// Log writes each warning to the log.
func (w Warnings) Log() {
	for _, warning := range w {
		logrus.Warn(warning)
	}
}

// dropIgnored adds a warning for each setting that has no effect, and resets those that other code would otherwise use.
func dropIgnored(cfg *config.Config, w *Warnings) {
	oci, containerd := &cfg.Workers.OCI, cfg.Workers.Containerd
	// Stock would also start the containerd worker, but always builds on the first worker, which is the OCI worker.
	if containerd.Enabled != nil && *containerd.Enabled {
		w.ignored("--containerd-worker or worker.containerd.enabled", onlyOCIWorker)
	}
	if onByDefault(containerd.Enabled) {
		containerd.Enabled = nil
		for _, key := range keysSet(reflect.ValueOf(containerd)) {
			w.ignored("worker.containerd."+key, onlyOCIWorker)
		}
	}
	if oci.Snapshotter == stargzName && oci.ProxySnapshotterPath == "" {
		w.ignored("--oci-worker-snapshotter or worker.oci.snapshotter",
			"lazylayerd mounts layers itself in place of stargz, eStargz layers too")
		oci.Snapshotter = "auto"
	}
	if oci.StargzSnapshotterConfig != nil {
		w.ignored("worker.oci.stargzSnapshotter", "lazylayerd does not contain that snapshotter")
	}
	if cfg.GRPC.SecurityDescriptor != "" {
		w.ignored("grpc.securityDescriptor", "it applies only to Windows")
	}
	if cfg.GRPC.TLS.CA != "" && cfg.GRPC.TLS.Cert == "" {
		w.ignored("--tlscacert or grpc.tls.ca", "without --tlscert and --tlskey there is no TLS, and no client is checked")
	}
	cfg.Entitlements = slices.DeleteFunc(cfg.Entitlements, func(name string) bool {
		err := checkEntitlement(name)
		if err != nil {
			w.ignored("an entry of insecure-entitlements", err.Error())
		}
		return err != nil
	})
}

// keysSet returns the TOML keys of a section's fields that have a value.
func keysSet(section reflect.Value) (keys []string) {
	for field, value := range section.Fields() {
		if field.Anonymous {
			keys = append(keys, keysSet(value)...)
		} else if !value.IsZero() {
			key, _, _ := strings.Cut(field.Tag.Get("toml"), ",")
			keys = append(keys, key)
		}
	}
	return keys
}
