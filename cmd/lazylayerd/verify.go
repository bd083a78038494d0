package main

import (
	"context"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/internal/tools/images"
)

func verifyCommand() *cli.Command {
	return &cli.Command{
		Name:        "verify",
		Usage:       "read every layer whole, and check its digest, its diff ID and its index",
		ArgsUsage:   "SOURCE",
		Description: sourceHelp + " The first layer that fails ends the command.\n\n  lazylayerd verify oci:./cache",
		Flags:       everyLayerFlags(),
		Action:      withArguments(1, 1, verify),
	}
}

func verify(ctx context.Context, command *cli.Command) error {
	progress, stop := showProgress("verifying")
	layers, err := images.Verify(ctx, command.Args().First(), command.String("platform"), progress)
	stop()
	if err != nil {
		return err
	}
	if command.Bool("json") {
		return printJSON(map[string]any{"layers": layers})
	}
	rows := [][]string{{"DIGEST", "DIFF ID", "SIZE", "RESULT"}}
	for _, l := range layers {
		result := "ok, without an index"
		if l.Indexed {
			result = "ok, and its index agrees"
		}
		rows = append(rows, []string{shortDigest(l.Digest), shortDigest(l.DiffID), size(l.Size), result})
	}
	return printTable(rows)
}
