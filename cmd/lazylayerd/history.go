package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"

	"github.com/urfave/cli/v3"
	"golang.org/x/term"

	"github.com/lazylayer/lazylayer/internal/history"
	"github.com/lazylayer/lazylayer/internal/util/printable"
)

func historyCommand() *cli.Command {
	return &cli.Command{
		Name:        "history",
		Usage:       "work with the build records of any buildkitd",
		Description: "  lazylayerd history export -o build.dockerbuild",
		Action:      needsCommand,
		Commands: []*cli.Command{{
			Name:      "export",
			Usage:     "write build records as a bundle, as `buildx history export` does",
			ArgsUsage: "[REF...]",
			Description: "REF is a record's ID, BUILDER/NODE/ID as buildx reports it, or ^N for the Nth build before\n" +
				"the newest. With none, exports the newest finished build.\n\n" +
				"  lazylayerd history export --addr tcp://builder:1234 --tlsdir ./certs -o build.dockerbuild",
			Flags: append([]cli.Flag{
				&cli.StringFlag{Name: "output", Aliases: []string{"o"}, Usage: "write to `FILE` (default: standard output)"},
				switchFlag("all", "export every finished build"),
				&cli.BoolFlag{Name: "finalize", Hidden: true}, // buildx's flag for what we always do
			}, builderFlags()...),
			Action: withArguments(0, math.MaxInt, exportHistory),
		}},
	}
}

func exportHistory(ctx context.Context, command *cli.Command) error {
	endpoint, output := endpointOf(command), command.String("output")
	options := history.Options{Refs: command.Args().Slice(), All: command.Bool("all"), Timeout: endpoint.Timeout}
	toStdout := output == "" || output == "-"
	switch {
	case options.All && len(options.Refs) > 0:
		return usageError(command, errors.New("--all takes no REF"))
	case slices.Contains(options.Refs, ""):
		return usageError(command, errors.New("a REF is empty"))
	case output == "" && command.IsSet("output"):
		return usageError(command, errors.New("the FILE of -o is empty"))
	case toStdout && term.IsTerminal(int(os.Stdout.Fd())):
		return usageError(command, errors.New("a bundle is not for a terminal: give -o FILE"))
	}
	connection, err := endpoint.Connect(ctx)
	if err != nil {
		return err
	}
	defer connection.Close()

	progress, stop := showProgress("receiving")
	options.OnProgress = func(expected, arrived int64) {
		progress.Total.Add(expected)
		progress.Done.Add(arrived)
	}
	var result history.Result
	if toStdout {
		result, err = history.Export(ctx, connection, os.Stdout, options)
	} else {
		result, err = history.ExportFile(ctx, connection, output, options)
	}
	stop()
	for _, id := range result.Running {
		fmt.Fprintf(os.Stderr, "build %s is still running, and was left out\n", printable.Text(id))
	}
	return err
}
