package main

import (
	"context"
	"fmt"
	"strconv"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/tools/status"
	"github.com/lazylayer/lazylayer/internal/util/printable"
)

func statusCommand() *cli.Command {
	root := textFlag("root", "ask the one that keeps its state in `DIR`, and not at an address")
	return &cli.Command{
		Name:  "status",
		Usage: "show how a running daemon or snapshotter serves each layer, and at what cost",
		Description: "Lists the layers that it has met since it started.\n\n" +
			"  lazylayerd status --addr unix://$XDG_RUNTIME_DIR/buildkit/buildkitd.sock",
		Flags:  append(builderFlags(), root, jsonFlag()),
		Action: withArguments(0, 0, showStatus),
	}
}

func askStatus(ctx context.Context, command *cli.Command) (layer.Report, error) {
	endpoint := endpointOf(command)
	if dir := command.String("root"); dir != "" {
		return status.OfRoot(ctx, dir, endpoint.Timeout)
	}
	return status.Of(ctx, endpoint)
}

func showStatus(ctx context.Context, command *cli.Command) error {
	report, err := askStatus(ctx, command)
	if err != nil {
		return err
	}
	if command.Bool("json") {
		return printJSON(report)
	}
	if !report.Lazy {
		fmt.Println("lazy layers are off:", printable.Text(report.Reason))
	}
	row := func(name, total string, cost layer.Cost, rest ...string) []string {
		requests, waited := strconv.FormatInt(cost.Requests, 10), fmt.Sprintf("%.2fs", cost.WaitedSeconds)
		return append([]string{name, total, size(cost.Bytes), requests, waited}, rest...)
	}
	rows := [][]string{{"LAYER", "SIZE", "FETCHED", "REQUESTS", "WAITED", "WAY", "WHY"}}
	for _, l := range report.Layers {
		known := "-"
		if l.Size > 0 {
			known = size(l.Size)
		}
		rows = append(rows, row(shortDigest(l.Digest), known, l.Cost, string(l.State), l.Reason))
	}
	rows = append(rows, row("total", "", report.Total))
	if err := printTable(rows); err != nil || report.ReadFailures == 0 {
		return err
	}
	_, err = fmt.Println("failed reads:", report.ReadFailures)
	return err
}
