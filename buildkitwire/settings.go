package buildkitwire

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/docker/go-units"
	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/buildkitd"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/exporter"
	"github.com/lazylayer/lazylayer/internal/account"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

const (
	cacheSizeName   = "chunk-cache-size"
	upgradeZstdName = "upgrade-zstd-cache"
	summaryFileName = "summary-file"

	upgradeZstdVariable = "LAZYLAYER_UPGRADE_ZSTD_CACHE"
	upgradeVariable     = "LAZYLAYER_UPGRADE_CACHE"
	lazyVariable        = "LAZYLAYER_LAZY"
	completeVariable    = "LAZYLAYER_COMPLETE_AFTER"
	mountsVariable      = "LAZYLAYER_CACHE_MOUNTS"
	excludeVariable     = "LAZYLAYER_CACHE_MOUNTS_EXCLUDE"
	// These two are for our own tests, which would otherwise wait out the defaults many times.
	delayVariable    = "LAZYLAYER_TEST_DELAY"
	patienceVariable = "LAZYLAYER_TEST_PATIENCE"

	defaultDelay         = 10 * time.Second
	defaultCompleteAfter = 5 * time.Minute
	// minCacheSize also catches a number whose unit was left out.
	minCacheSize = 8 << 20
)

var errTurnedOff = errors.New(lazyVariable + " turns them off")

// settings are the options that stock lacks. Each has an environment variable because, unlike an unknown flag, a
// variable does no harm when the user switches back to stock.
type settings struct {
	cacheSize   int64 // zero for the default
	lazy        bool
	upgrade     exporter.Upgrade
	summaryFile string
	cacheMounts cachemounts.Defaults
	delay       time.Duration // how long background work waits
	patience    time.Duration // how long a read keeps retrying
	// completeAfter is how long a step runs before its layers are fully downloaded. A negative value means never.
	completeAfter time.Duration
}

func usageError(format string, values ...any) error {
	return cli.Exit(fmt.Sprintf(format, values...), buildkitd.ExitUsage)
}

func cacheSizeFlag() cli.Flag {
	return &cli.StringFlag{
		Name: cacheSizeName, Sources: cli.EnvVars("LAZYLAYER_CHUNK_CACHE_SIZE"),
		Usage: "keep at most `SIZE` of fetched chunks, such as 2GiB (default: a tenth of the filesystem, and 10GiB at most)",
	}
}

func settingsFlags() []cli.Flag {
	return []cli.Flag{
		cacheSizeFlag(),
		&cli.BoolFlag{
			Name:  upgradeZstdName,
			Usage: "export a cache that asks for compression=zstd as zstd:chunked [$" + upgradeZstdVariable + "]",
		},
		&cli.StringFlag{
			Name: summaryFileName, Sources: cli.EnvVars("LAZYLAYER_SUMMARY_FILE"),
			Usage: "append a line of JSON to `FILE` for each build",
		},
	}
}

// layerSettings reads the settings that the daemon and the snapshotter share.
func layerSettings(command *cli.Command) (s settings, err error) {
	if text := strings.TrimSpace(command.String(cacheSizeName)); text != "" {
		s.cacheSize, err = units.RAMInBytes(text)
		if err != nil || s.cacheSize < minCacheSize {
			least := units.BytesSize(minCacheSize)
			return s, usageError("--%s: %q is not a size of %s or more, such as 2GiB", cacheSizeName, text, least)
		}
	}
	if s.patience, err = durationIn(patienceVariable, ranges.DefaultPatience); err != nil {
		return s, err
	}
	s.lazy, err = switchIn(lazyVariable, true)
	return s, err
}

func daemonSettings(command *cli.Command) (s settings, err error) {
	if s, err = layerSettings(command); err != nil {
		return s, err
	}
	s.upgrade.Zstd = command.Bool(upgradeZstdName)
	if !command.IsSet(upgradeZstdName) {
		if s.upgrade.Zstd, err = switchIn(upgradeZstdVariable, false); err != nil {
			return s, err
		}
	}
	if s.upgrade.All, err = switchIn(upgradeVariable, false); err != nil {
		return s, err
	}
	if s.cacheMounts.Export, err = switchIn(mountsVariable, false); err != nil {
		return s, err
	}
	if s.cacheMounts.Exclude, err = exclusion(); err != nil {
		return s, err
	}
	if s.delay, err = durationIn(delayVariable, defaultDelay); err != nil {
		return s, err
	}
	if s.completeAfter, err = completionDelay(); err != nil {
		return s, err
	}
	if path := strings.TrimSpace(command.String(summaryFileName)); path != "" {
		s.summaryFile, err = filepath.Abs(path)
		if err == nil {
			err = account.AppendToFile(s.summaryFile, nil)
		}
		if err != nil {
			return s, fmt.Errorf("--%s: %w", summaryFileName, err)
		}
	}
	return s, nil
}

// exclusion reads the daemon's list of excluded cache mounts. It refuses a mistyped name, which would exclude nothing.
func exclusion() (string, error) {
	for _, setting := range os.Environ() {
		name, _, _ := strings.Cut(setting, "=")
		rest, isOurs := strings.CutPrefix(strings.ToUpper(name), "LAZYLAYER")
		if isOurs && name != mountsVariable && name != excludeVariable && cachemounts.MeantForMounts.MatchString(rest) {
			return "", usageError("%.100q is neither %s nor %s", name, mountsVariable, excludeVariable)
		}
	}
	return os.Getenv(excludeVariable), nil
}

func completionDelay() (time.Duration, error) {
	delay, err := durationIn(completeVariable, defaultCompleteAfter)
	if err == nil {
		return delay, nil
	}
	if isOn, switchErr := switchIn(completeVariable, true); switchErr == nil && !isOn {
		return -1, nil
	}
	return 0, usageError("%v, nor off", err)
}

func durationIn(variable string, fallback time.Duration) (time.Duration, error) {
	text := os.Getenv(variable)
	duration, err := time.ParseDuration(cmp.Or(strings.ToLower(strings.TrimSpace(text)), fallback.String()))
	if err != nil || duration < 0 {
		return 0, usageError("%s=%q is not a duration such as 90s or 5m", variable, text)
	}
	return duration, nil
}

// switchIn reads a boolean environment variable. It accepts YAML's words for booleans, because users set these
// variables in YAML files.
func switchIn(variable string, fallback bool) (bool, error) {
	switch text := os.Getenv(variable); strings.ToLower(strings.TrimSpace(text)) {
	case "":
		return fallback, nil
	case "on", "true", "yes", "1":
		return true, nil
	case "off", "false", "no", "0":
		return false, nil
	default:
		return false, usageError("%s=%q is neither on nor off", variable, text)
	}
}
