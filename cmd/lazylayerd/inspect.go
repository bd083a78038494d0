package main

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/internal/tools/images"
)

func everyLayerFlags() []cli.Flag {
	return []cli.Flag{&cli.StringFlag{Name: "platform", Usage: "take only an index's image for `PLATFORM`"}, jsonFlag()}
}

func inspectCommand() *cli.Command {
	return &cli.Command{
		Name:        "inspect",
		Usage:       "say of each layer whether it can be lazy, and why not",
		ArgsUsage:   "SOURCE",
		Description: sourceHelp + " Indexes are fetched, and a layer\nwithout one only if the answer for another depends on it.\n\n  lazylayerd inspect localhost:5000/app:cache",
		Flags:       everyLayerFlags(),
		Action:      withArguments(1, 1, inspect),
	}
}

func inspect(ctx context.Context, command *cli.Command) error {
	progress, stop := showProgress("downloading layers without an index")
	found, err := images.Inspect(ctx, command.Args().First(), command.String("platform"), progress)
	stop()
	if err != nil {
		return err
	}
	if command.Bool("json") {
		return printJSON(found)
	}
	rows := [][]string{{"LAYER", "ON", "DIGEST", "PLATFORM", "SIZE", "FORMAT", "LAZY"}}
	for _, l := range found.Layers {
		if l.OfCacheMount {
			continue
		}
		parent, lazy := "-", "yes"
		if l.Parent != 0 {
			parent = strconv.Itoa(l.Parent)
		}
		switch {
		case l.Lazy:
		case l.LazyRootless:
			lazy = "only rootless: " + l.Reason
		case l.LazyAsRoot:
			lazy = "only as root: " + l.Reason
		default:
			lazy = "no: " + l.Reason
		}
		rows = append(rows, []string{strconv.Itoa(l.Number), parent, shortDigest(l.Digest), cmp.Or(l.Platform, "-"), size(l.Size), l.Format, lazy})
	}
	if err := printTable(rows); err != nil || len(found.CacheMounts) == 0 {
		return err
	}
	rows = [][]string{{"CACHE MOUNT", "OWNER", "FILES", "SIZE", "STORED", "BLOBS", "LAST USED"}}
	for _, m := range found.CacheMounts {
		owner := "-"
		if m.Start.Directory != "" {
			owner = fmt.Sprintf("%d:%d %04o", m.Start.UID, m.Start.GID, m.Start.Mode)
		}
		rows = append(rows, []string{m.ID, owner, strconv.Itoa(m.Files), size(m.Size), size(m.StoredSize), strconv.Itoa(len(m.Blobs)), m.Used.Format(time.RFC3339)})
	}
	fmt.Println()
	return printTable(rows)
}
