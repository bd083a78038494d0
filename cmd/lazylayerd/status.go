package main

import (
	"context"
	"fmt"
	"strconv"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/internal/tools/status"
	"github.com/lazylayer/lazylayer/internal/util/printable"
)

func statusCommand() *cli.Command {
	return &cli.Command{
		Name:        "status",
		Usage:       "show how a running daemon or snapshotter serves each layer, and at what cost",
		Description: "Lists the layers that it has met since it started.\n\n  lazylayerd status --addr unix://$XDG_RUNTIME_DIR/buildkit/buildkitd.sock",
		Flags:       append(builderFlags(), &cli.StringFlag{Name: "root", Usage: "ask the one that keeps its state in `DIR`, and not at an address"}, jsonFlag()),
		Action:      withArguments(0, 0, showStatus),
	}
}

func askStatus(ctx context.Context, command *cli.Command) (status.Report, error) {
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
	seconds := func(s float64) string { return fmt.Sprintf("%.2fs", s) }
	rows := [][]string{{"LAYER", "SIZE", "FETCHED", "REQUESTS", "WAITED", "WAY", "WHY"}}
	for _, l := range report.Layers {
		known := "-"
		if l.Size > 0 {
			known = size(l.Size)
		}
		rows = append(rows, []string{shortDigest(l.Digest), known, size(l.Bytes), strconv.FormatInt(l.Requests, 10), seconds(l.WaitedSeconds), string(l.State), l.Reason})
	}
	total := report.Total
	rows = append(rows, []string{"total", "", size(total.Bytes), strconv.FormatInt(total.Requests, 10), seconds(total.WaitedSeconds)})
	if err := printTable(rows); err != nil || report.ReadFailures == 0 {
		return err
	}
	_, err = fmt.Println("failed reads:", report.ReadFailures)
	return err
}
