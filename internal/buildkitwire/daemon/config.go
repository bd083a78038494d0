package daemon

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/moby/buildkit/cmd/buildkitd/config"
	sessionauth "github.com/moby/buildkit/session/auth"
	"github.com/moby/buildkit/util/appdefaults"
	"github.com/moby/buildkit/util/archutil"
	"github.com/moby/buildkit/util/resolver/limited"
	"github.com/moby/sys/userns"
	"github.com/pelletier/go-toml/v2"
	"github.com/sirupsen/logrus"
	"github.com/urfave/cli/v3"
)

var (
	errNoContainerdWorker = errors.New("lazylayerd has only the OCI worker")
	knownEntitlements     = []string{"network.host", "security.insecure", "device"}
)

// usesHomeDirectory is buildkitd's rule for when paths default to the user's own.
func usesHomeDirectory() bool {
	name := os.Getenv("USER")
	return userns.RunningInUserNS() && name != "" && name != "root"
}

func defaultConfigPath() string {
	if usesHomeDirectory() {
		return filepath.Join(appdefaults.UserConfigDir(), "buildkitd.toml")
	}
	return filepath.Join(appdefaults.ConfigDir, "buildkitd.toml")
}

// loadConfig layers the flags over the file, and both over the defaults.
func loadConfig(command *cli.Command) (*config.Config, error) {
	path := command.String(configFlag)
	text, err := os.ReadFile(path)
	if err != nil && (path != defaultConfigPath() && path != "" || !errors.Is(err, os.ErrNotExist)) {
		return nil, fmt.Errorf("--%s: %w", configFlag, err)
	}
	cfg, err := parseConfig(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	cfg.Workers.OCI.Rootless = cfg.Workers.OCI.Rootless || userns.RunningInUserNS()
	for _, o := range overrides(cfg) {
		if name := o.flag.Names()[0]; command.IsSet(name) {
			if err := o.apply(command); err != nil {
				return nil, cli.Exit(fmt.Sprintf("--%s: %v", name, err), exitUsage)
			}
		}
	}
	if err := checkConfig(cfg); err != nil {
		return nil, err
	}
	return cfg, fillDefaults(cfg)
}

// parseConfig is stricter than BuildKit's loader, which skips unknown keys.
func parseConfig(text []byte) (*config.Config, error) {
	if bytes.HasPrefix(text, []byte{0xff, 0xfe}) || bytes.HasPrefix(text, []byte{0xfe, 0xff}) {
		return nil, errors.New("the file is UTF-16: save it as UTF-8")
	}
	var cfg config.Config
	err := toml.NewDecoder(bytes.NewReader(withoutBOM(text))).DisallowUnknownFields().Decode(&cfg)
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		return nil, fmt.Errorf("line %d: BuildKit has no key %q", line, strings.Join(unknown.Errors[0].Key(), "."))
	}
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, column := syntax.Position()
		return nil, fmt.Errorf("line %d, column %d: %w", line, column, err)
	}
	return &cfg, err
}

func withoutBOM(text []byte) []byte { return bytes.TrimPrefix(text, []byte("\ufeff")) }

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

func fillDefaults(cfg *config.Config) (err error) {
	root, address, cniConfig := appdefaults.Root, appdefaults.Address, appdefaults.DefaultCNIConfigPath
	if usesHomeDirectory() {
		root, address, cniConfig = appdefaults.UserRoot(), appdefaults.UserAddress(), appdefaults.UserCNIConfigPath
		_ = appdefaults.EnsureUserAddressDir() // listening reports it, if the directory is needed
	}
	if len(cfg.GRPC.Address) == 0 {
		cfg.GRPC.Address = []string{address}
	}
	cfg.GRPC.UID = cmp.Or(cfg.GRPC.UID, new(os.Getuid()))
	cfg.GRPC.GID = cmp.Or(cfg.GRPC.GID, new(os.Getgid()))
	cfg.OTEL.SocketPath = cmp.Or(cfg.OTEL.SocketPath, appdefaults.TraceSocketPath(usesHomeDirectory()))
	cfg.ProvenanceEnvDir = cmp.Or(cfg.ProvenanceEnvDir, filepath.Join(appdefaults.ConfigDir, "provenance.d"))
	if len(cfg.CDI.SpecDirs) == 0 {
		cfg.CDI.SpecDirs = appdefaults.CDISpecDirs
	}

	oci := &cfg.Workers.OCI
	if oci.Mode = cmp.Or(oci.Mode, "auto"); oci.Mode == "auto" && oci.Rootless {
		oci.Mode = "host"
	}
	oci.CNIConfigPath = cmp.Or(oci.CNIConfigPath, cniConfig)
	oci.CNIBinaryPath = cmp.Or(oci.CNIBinaryPath, appdefaults.DefaultCNIBinDir)
	oci.BridgeName = cmp.Or(oci.BridgeName, appdefaults.BridgeName)
	oci.BridgeSubnet = cmp.Or(oci.BridgeSubnet, appdefaults.BridgeSubnet)

	cfg.Root, err = filepath.Abs(cmp.Or(cfg.Root, root))
	return err
}

// applyProcessSettings sets what BuildKit keeps in package variables.
func applyProcessSettings(cfg *config.Config) error {
	switch cfg.Log.Format {
	case "", "text":
		logrus.SetFormatter(&logrus.TextFormatter{FullTimestamp: true})
	case "json":
		logrus.SetFormatter(&logrus.JSONFormatter{})
	default:
		return fmt.Errorf("--log-format or log.format is %q, and not text or json", cfg.Log.Format)
	}
	fallback := "info"
	if cfg.Trace { //nolint:staticcheck // old files still have it
		fallback = "trace"
	} else if cfg.Debug { //nolint:staticcheck // old files still have it
		fallback = "debug"
	}
	level, err := logrus.ParseLevel(cmp.Or(cfg.Log.Level, fallback))
	if err != nil {
		return fmt.Errorf("--log-level or log.level: %w", err)
	}
	logrus.SetLevel(level)

	system := cmp.Or(cfg.System, &config.SystemConfig{})
	if system.PlatformsCacheMaxAge != nil {
		archutil.CacheMaxAge = system.PlatformsCacheMaxAge.Duration
	}
	if system.MaxRegistryConcurrency != nil {
		limited.SetMaxConcurrency(int64(*system.MaxRegistryConcurrency))
	}
	if system.SessionAuthTimeout != nil {
		sessionauth.SessionAuthTimeout = system.SessionAuthTimeout.Duration
	}
	return nil
}
