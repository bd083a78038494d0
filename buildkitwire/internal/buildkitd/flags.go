package buildkitd

import (
	"errors"
	"strings"

	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/moby/sys/userns"
	"github.com/urfave/cli/v3"
)

const (
	// ConfigFlag is the flag that gives the path of buildkitd.toml.
	ConfigFlag         = "config"
	saveCacheDebugFlag = "save-cache-debug"
)

// override is a flag, and the function that applies the flag to the configuration when it is set.
type override struct {
	flag  cli.Flag
	apply func(*cli.Command) error
}

// Flags returns buildkitd's flags. The flags in more are inserted after the first few.
func Flags(more ...cli.Flag) []cli.Flag {
	all := []cli.Flag{
		&cli.StringFlag{
			Name: ConfigFlag, Usage: "read `FILE` as buildkitd.toml",
			Value: defaultConfigPath(), Sources: cli.EnvVars("BUILDKITD_CONFIG"),
		},
		&cli.BoolFlag{Name: saveCacheDebugFlag, Usage: "keep what cache keys were computed from, in cache-debug.db"},
		&cli.BoolFlag{Name: "version", Aliases: []string{"v"}, Usage: "print BuildKit's version, and ours"},
	}
	all = append(all, more...)
	for _, o := range overrides(&config.Config{}, &Warnings{}) {
		all = append(all, o.flag)
	}
	return all
}

// overrides lists buildkitd's flags. If two flags set the same value, the later one in the list wins.
func overrides(cfg *config.Config, warnings *Warnings) []override {
	oci := &cfg.Workers.OCI
	all := []override{
		parsed("root", "keep state in `DIR`", assign(&cfg.Root)),
		list("addr", "listen on `ADDRESS`: unix://, tcp:// or fd://", assign(&cfg.GRPC.Address)),
		parsed("group", "give unix sockets to `GROUP`, a name or a number", unlessEmpty(func(group string) (err error) {
			cfg.GRPC.GID, err = parseGroup(group)
			return err
		})),
		parsed("tlscert", "serve TLS with the certificate in `FILE`", unlessEmpty(assign(&cfg.GRPC.TLS.Cert))),
		parsed("tlskey", "serve TLS with the key in `FILE`", unlessEmpty(assign(&cfg.GRPC.TLS.Key))),
		parsed("tlscacert", "require client certificates signed by the CA in `FILE`", unlessEmpty(assign(&cfg.GRPC.TLS.CA))),
		toggle("debug", "short for --log-level=debug", logLevelIfOn(cfg, "debug")),
		toggle("trace", "short for --log-level=trace", logLevelIfOn(cfg, "trace")),
		parsed("log-level", "log at `LEVEL` and above (default: info)", assign(&cfg.Log.Level), "BUILDKITD_LOG_LEVEL"),
		parsed("log-format", "log as `FORMAT`: text or json", assign(&cfg.Log.Format)),
		parsed("debugaddr", "serve profiles and metrics on `ADDRESS`", assign(&cfg.GRPC.DebugAddress), "BUILDKITD_DEBUGADDR"),
		parsed("otel-socket-path", "collect traces from steps on the socket `PATH`", assign(&cfg.OTEL.SocketPath)),
		list("allow-insecure-entitlement", "let builds ask for `NAME`: "+strings.Join(knownEntitlements, ", "),
			assignEntitlements(&cfg.Entitlements)),
		toggle("proxy-network", "send the traffic of all builds through BuildKit's proxy", assign(&cfg.ProxyNetwork)),
		toggle("cdi-disabled", "turn the Container Device Interface off", assignPointer(&cfg.CDI.Disabled)),
		list("cdi-spec-dir", "look for CDI specifications in `DIR`", assign(&cfg.CDI.SpecDirs)),
		toggle("rootless", "use the defaults for rootless containers (default: on in a user namespace)", assign(&oci.Rootless)),

		parsed("oci-worker", "`WHETHER` to run the OCI worker: true or auto", assignBoolOrAuto(&oci.Enabled)),
		toggle("oci-worker-rootless", "like --rootless", func(on bool) error {
			oci.Rootless = on
			if on && !userns.RunningInUserNS() {
				return errors.New("this is not a user namespace: start the daemon with rootlesskit")
			}
			return nil
		}),
		toggle("oci-worker-no-process-sandbox", "run steps in the daemon's PID namespace, where they can kill it",
			assign(&oci.NoProcessSandbox)),
		parsed("oci-worker-snapshotter", "snapshotter `NAME`: auto and overlayfs are lazy, native and fuse-overlayfs are not",
			assign(&oci.Snapshotter)),
		parsed("oci-worker-proxy-snapshotter-path", "use the snapshotter at `SOCKET`, and not lazylayer's",
			assign(&oci.ProxySnapshotterPath)),
		list("oci-worker-labels", "label the worker with `KEY=VALUE`",
			func(pairs []string) error { return addLabels(&oci.Labels, pairs) }),
		list("oci-worker-platform", "offer `PLATFORM` instead of the detected ones", assign(&oci.Platforms)),
		parsed("oci-worker-binary", "run containers with `PROGRAM` instead of runc", assign(&oci.Binary)),
		parsed("oci-worker-apparmor-profile", "confine steps with the AppArmor profile `NAME`", assign(&oci.ApparmorProfile)),
		toggle("oci-worker-selinux", "give steps SELinux labels", assign(&oci.SELinux)),
		toggle("oci-worker-gc", "collect garbage automatically (default: on)", assignPointer(&oci.GC)),
		parsed("oci-worker-gc-keepstorage", "`RESERVED[,FREE[,MAXIMUM]]` megabytes for garbage collection",
			func(sizes string) error { return setGCSizes(&oci.GCConfig, sizes) }),
		parsed("oci-worker-net", "network `MODE` of steps: auto, bridge, cni or host", assign(&oci.Mode)),
		parsed("oci-cni-config-path", "read the CNI configuration from `FILE`", assign(&oci.CNIConfigPath)),
		parsed("oci-cni-binary-dir", "find CNI plugins in `DIR`", assign(&oci.CNIBinaryPath)),
		number("oci-cni-pool-size", "keep `N` network namespaces ready", assign(&oci.CNIPoolSize)),
		number("oci-max-parallelism", "run `N` steps at a time at most", assign(&oci.MaxParallelism)),

		parsed("containerd-worker", "`WHETHER` to run the containerd worker: ignored, since there is none",
			assignBoolOrAuto(&cfg.Workers.Containerd.Enabled)),
	}
	return append(all, containerdWorkerFlags(warnings)...)
}

// containerdWorkerFlags returns the containerd worker's flags, which are accepted but ignored with a warning.
func containerdWorkerFlags(warnings *Warnings) (all []override) {
	ignore := func(flag cli.Flag) override {
		return override{flag, func(*cli.Command) error {
			warnings.ignored("--"+flag.Names()[0], onlyOCIWorker)
			return nil
		}}
	}
	for name := range strings.FieldsSeq(`worker-addr worker-labels worker-platform worker-namespace worker-runtime worker-net
		worker-snapshotter worker-apparmor-profile worker-gc-keepstorage
		cni-config-path cni-binary-dir cni-pool-size max-parallelism`) {
		all = append(all, ignore(&cli.StringFlag{Name: "containerd-" + name, Hidden: true}))
	}
	for name := range strings.FieldsSeq("worker-rootless worker-selinux worker-gc worker-hyperv-isolation") {
		all = append(all, ignore(&cli.BoolFlag{Name: "containerd-" + name, Hidden: true}))
	}
	return all
}
