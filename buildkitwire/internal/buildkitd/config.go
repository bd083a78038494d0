package buildkitd

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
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

// usesHomeDirectory reports whether the default paths are per-user paths. It follows stock buildkitd's rule.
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

// LoadConfig returns the daemon's configuration. Flags override the file, and both override the defaults.
func LoadConfig(command *cli.Command) (*config.Config, Warnings, error) {
	path := command.String(ConfigFlag)
	text, err := os.ReadFile(path)
	isMissing := errors.Is(err, os.ErrNotExist)
	if err != nil && !isMissing {
		return nil, nil, fmt.Errorf("--%s: %w", ConfigFlag, err)
	}
	cfg, warnings, err := ParseConfig(text)
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w", path, err)
	}
	if isMissing && path != "" && path != defaultConfigPath() {
		warnings.ignored("--"+ConfigFlag+" "+path, "there is no such file")
	}
	for _, argument := range command.Args().Slice() {
		warnings.ignored(fmt.Sprintf("the argument %q", argument),
			"buildkitd takes only flags, and a switch is turned off as --name=false")
	}
	cfg.Workers.OCI.Rootless = cfg.Workers.OCI.Rootless || userns.RunningInUserNS()
	for _, o := range overrides(cfg, &warnings) {
		if name := o.flag.Names()[0]; command.IsSet(name) {
			if err := o.apply(command); err != nil {
				return nil, nil, cli.Exit(fmt.Sprintf("--%s: %v", name, err), ExitUsage)
			}
		}
	}
	if err := checkConfig(cfg); err != nil {
		return nil, nil, err
	}
	dropIgnored(cfg, &warnings)
	return cfg, warnings, fillDefaults(cfg)
}

// ParseConfig parses buildkitd.toml. It skips unknown keys as BuildKit's loader does, but returns a warning for each.
func ParseConfig(text []byte) (*config.Config, Warnings, error) {
	if bytes.HasPrefix(text, []byte{0xff, 0xfe}) || bytes.HasPrefix(text, []byte{0xfe, 0xff}) {
		return nil, nil, errors.New("the file is UTF-16: save it as UTF-8")
	}
	text = withoutBOM(text)
	cfg, err := config.Load(bytes.NewReader(text))
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, column := syntax.Position()
		return nil, nil, fmt.Errorf("line %d, column %d: %w", line, column, syntax)
	} else if err != nil {
		return nil, nil, err
	}
	var warnings Warnings
	err = toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(&config.Config{})
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		for _, key := range unknown.Errors {
			line, _ := key.Position()
			setting := fmt.Sprintf("%q, in line %d of the configuration,", strings.Join(key.Key(), "."), line)
			warnings.ignored(setting, "this release of BuildKit has no such key")
		}
	}
	return &cfg, warnings, nil
}

func withoutBOM(text []byte) []byte { return bytes.TrimPrefix(text, []byte("\ufeff")) }

func fillDefaults(cfg *config.Config) (err error) {
	root, address, cniConfig := appdefaults.Root, appdefaults.Address, appdefaults.DefaultCNIConfigPath
	if usesHomeDirectory() {
		root, address, cniConfig = appdefaults.UserRoot(), appdefaults.UserAddress(), appdefaults.UserCNIConfigPath
		// If this fails and the directory is needed, listening reports the error.
		_ = appdefaults.EnsureUserAddressDir()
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
	oci.Mode = cmp.Or(oci.Mode, "auto")
	if oci.Mode == "auto" && oci.Rootless {
		oci.Mode = "host"
	}
	oci.CNIConfigPath = cmp.Or(oci.CNIConfigPath, cniConfig)
	oci.CNIBinaryPath = cmp.Or(oci.CNIBinaryPath, appdefaults.DefaultCNIBinDir)
	oci.BridgeName = cmp.Or(oci.BridgeName, appdefaults.BridgeName)
	oci.BridgeSubnet = cmp.Or(oci.BridgeSubnet, appdefaults.BridgeSubnet)

	cfg.Root, err = filepath.Abs(cmp.Or(cfg.Root, root))
	return err
}

// applyProcessSettings applies the settings that BuildKit keeps in package variables.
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
