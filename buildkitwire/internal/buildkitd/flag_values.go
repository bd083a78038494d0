package buildkitd

import (
	"fmt"
	"math"
	"os/user"
	"strconv"
	"strings"

	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/urfave/cli/v3"
)

func parsed(name, usage string, set func(string) error, environment ...string) override {
	flag := &cli.StringFlag{Name: name, Usage: usage, Sources: cli.EnvVars(environment...)}
	return override{flag, func(c *cli.Command) error { return set(c.String(name)) }}
}

func list(name, usage string, set func([]string) error) override {
	flag := &cli.StringSliceFlag{Name: name, Usage: usage}
	return override{flag, func(c *cli.Command) error { return set(c.StringSlice(name)) }}
}

func toggle(name, usage string, set func(bool) error) override {
	return override{&cli.BoolFlag{Name: name, Usage: usage}, func(c *cli.Command) error { return set(c.Bool(name)) }}
}

func number(name, usage string, set func(int) error) override {
	flag := &cli.IntFlag{Name: name, Usage: usage, HideDefault: true}
	return override{flag, func(c *cli.Command) error { return set(c.Int(name)) }}
}

func assign[T any](field *T) func(T) error {
	return func(value T) error {
		*field = value
		return nil
	}
}

// unlessEmpty ignores an empty flag, so that the file's value stays in effect.
// Stock does the same for some flags, which a script may pass empty.
func unlessEmpty(set func(string) error) func(string) error {
	return func(text string) error {
		if text == "" {
			return nil
		}
		return set(text)
	}
}

func assignPointer(field **bool) func(bool) error {
	return func(value bool) error { return assign(field)(&value) }
}

func assignBoolOrAuto(field **bool) func(string) error {
	return func(text string) error {
		*field = nil
		if text == "" || strings.EqualFold(text, "auto") {
			return nil
		}
		value, err := strconv.ParseBool(text)
		if err != nil {
			return fmt.Errorf("%q is not true, false or auto", text)
		}
		*field = &value
		return nil
	}
}

func assignEntitlements(field *[]string) func([]string) error {
	return func(names []string) error {
		for _, name := range names {
			if err := checkEntitlement(name); err != nil {
				return err
			}
		}
		return assign(field)(names)
	}
}

func logLevelIfOn(cfg *config.Config, level string) func(bool) error {
	return func(on bool) error {
		if on {
			cfg.Log.Level = level
		}
		return nil
	}
}

func parseGroup(group string) (*int, error) {
	if gid, err := strconv.Atoi(group); err == nil {
		return &gid, nil
	}
	found, err := user.LookupGroup(group)
	if err != nil {
		return nil, err
	}
	gid, err := strconv.Atoi(found.Gid)
	return &gid, err
}

func addLabels(labels *map[string]string, pairs []string) error {
	if *labels == nil {
		*labels = map[string]string{}
	}
	for _, pair := range pairs {
		key, value, ok := strings.Cut(pair, "=")
		if !ok {
			return fmt.Errorf("%q is not KEY=VALUE", pair)
		}
		(*labels)[key] = value
	}
	return nil
}

func setGCSizes(gc *config.GCConfig, sizes string) error {
	const maxMegabytes = math.MaxInt64 / 1_000_000
	fields := []*config.DiskSpace{&gc.GCReservedSpace, &gc.GCMinFreeSpace, &gc.GCMaxUsedSpace}
	for _, field := range fields {
		*field = config.DiskSpace{}
	}
	if sizes == "" {
		return nil
	}
	for i, size := range strings.SplitN(sizes, ",", len(fields)) {
		megabytes, err := strconv.ParseInt(size, 10, 64)
		if err != nil {
			return fmt.Errorf("%q is not a number of megabytes", size)
		}
		fields[i].Bytes = min(max(megabytes, -maxMegabytes), maxMegabytes) * 1e6
	}
	return nil
}
