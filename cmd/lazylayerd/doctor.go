package main

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/internal/tools/doctor"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:      "doctor",
		Usage:     "check that this host can run lazy layers",
		ArgsUsage: "[REFERENCE]",
		Description: "Run it as the user who runs the daemon. Given an image or a cache, it checks its registry too.\n\n" +
			"  lazylayerd doctor localhost:5000/app:cache",
		Flags:  []cli.Flag{textFlag("root", "check for a daemon that keeps its state in `DIR`"), jsonFlag()},
		Action: withArguments(0, 1, examine),
	}
}

func probeCommand() *cli.Command {
	return &cli.Command{
		Name:   doctor.ProbeCommand,
		Hidden: true,
		Action: withArguments(1, 2, func(_ context.Context, command *cli.Command) error {
			return doctor.Probe(os.Stdout, command.Args().Slice())
		}),
	}
}

func examine(ctx context.Context, command *cli.Command) (err error) {
	checks := doctor.Examine(ctx, command.String("root"), command.Args().First())
	var rows [][]string
	var failed []string
	for _, check := range checks {
		if check.OK {
			rows = append(rows, []string{"ok", check.Name, check.Detail})
		} else {
			rows = append(rows, []string{"FAILED", check.Name, check.Detail}, []string{"", "", "remedy: " + check.Remedy})
			failed = append(failed, check.Name)
		}
	}
	if command.Bool("json") {
		err = printJSON(map[string]any{"checks": checks})
	} else {
		err = printTable(rows)
	}
	if err == nil && len(failed) > 0 {
		return fmt.Errorf("these checks failed: %s", strings.Join(failed, ", "))
	}
	return err
}
