package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/internal/tools/images"
	"github.com/lazylayer/lazylayer/internal/util/printable"
)

func everyLayerFlags() []cli.Flag {
	return []cli.Flag{&cli.StringFlag{Name: "platform", Usage: "take only an index's image for `PLATFORM`"}, jsonFlag()}
}

func inspectCommand() *cli.Command {
	return &cli.Command{
		Name:      "inspect",
		Usage:     "show a cache's stages and steps with their sizes, and whether each layer can be lazy",
		ArgsUsage: "SOURCE",
		Description: sourceHelp + "\nAn image, or a cache that names no steps, is shown by its layers. Only indexes are fetched.\n" +
			"A layer without an index is downloaded only if the answer for another layer depends on it.\n\n" +
			"  lazylayerd inspect type=registry,ref=localhost:5000/app:cache",
		Flags:  append(everyLayerFlags(), &cli.BoolFlag{Name: "layers", Usage: "show a row for each layer, and not for each step"}),
		Action: withArguments(1, 1, inspect),
	}
}

func inspect(ctx context.Context, command *cli.Command) error {
	progress, stop := showProgress("downloading layers without an index")
	found, err := images.Inspect(ctx, command.Args().First(), command.String("platform"), progress)
	stop()
	switch {
	case err != nil:
		return err
	case command.Bool("json"):
		return printJSON(found)
	case command.Bool("layers") || len(found.Steps) == 0:
		return printTables(layerRows(found.Layers), mountRows(found.CacheMounts), sizeRows(found.Sizes))
	default:
		return printTables(stepRows(found), mountRows(found.CacheMounts), sizeRows(found.Sizes))
	}
}

func laziness(l images.Inspected) string {
	switch {
	case l.Lazy:
		return "yes"
	case l.LazyRootless:
		return "only rootless: " + l.Reason
	case l.LazyAsRoot:
		return "only as root: " + l.Reason
	default:
		return "no: " + l.Reason
	}
}

func layerRows(layers []images.Inspected) [][]string {
	rows := [][]string{{"LAYER", "ON", "DIGEST", "PLATFORM", "SIZE", "FORMAT", "LAZY"}}
	for _, l := range layers {
		parent := "-"
		if l.Parent != 0 {
			parent = strconv.Itoa(l.Parent)
		}
		if !l.OfCacheMount {
			rows = append(rows, []string{strconv.Itoa(l.Number), parent, shortDigest(l.Digest), cmp.Or(l.Platform, "-"), size(l.Size), l.Format, laziness(l)})
		}
	}
	return rows
}

func stepRows(found images.Inspection) [][]string {
	rows, stageSizes, unnamed := [][]string{{"SIZE", "LAYER", "STEP", "LAZY"}}, map[string]int64{}, found.Sizes.Layers
	for _, step := range found.Steps {
		stageSizes[step.StageName()], unnamed = stageSizes[step.StageName()]+step.Size, unnamed-step.Size
	}
	var indent string
	if len(stageSizes) > 1 {
		indent = "  "
	}
	for i, step := range found.Steps {
		if len(stageSizes) > 1 && (i == 0 || found.Steps[i-1].StageName() != step.StageName()) {
			rows = append(rows, []string{size(stageSizes[step.StageName()]), "-", "stage " + cmp.Or(step.StageName(), "(none)"), "-"})
		}
		shown := step.Top
		if at := slices.IndexFunc(step.Layers, func(number int) bool { return !found.Layers[number-1].Lazy }); at >= 0 {
			shown = step.Layers[at]
		}
		rows = append(rows, []string{size(step.Size), strconv.Itoa(step.Top), indent + printable.Short(step.Name()), laziness(found.Layers[shown-1])})
	}
	if unnamed > 0 {
		rows = append(rows, []string{size(unnamed), "-", "layers of no listed step; see --layers", "-"})
	}
	return rows
}

// mountRows returns no rows if there are no mounts.
func mountRows(mounts []images.InspectedMount) (rows [][]string) {
	if len(mounts) > 0 {
		rows = [][]string{{"CACHE MOUNT", "OWNER", "FILES", "SIZE", "STORED", "BLOBS", "LAST USED"}}
	}
	for _, m := range mounts {
		owner := "-"
		if m.Start.Directory != "" {
			owner = fmt.Sprintf("%d:%d %04o", m.Start.UID, m.Start.GID, m.Start.Mode)
		}
		rows = append(rows, []string{m.ID, owner, strconv.Itoa(m.Files), size(m.Size), size(m.StoredSize), strconv.Itoa(len(m.Blobs)), m.Used.Format(time.RFC3339)})
	}
	return rows
}

func sizeRows(sizes images.Sizes) (rows [][]string) {
	if sizes.Total > sizes.Layers {
		rows = append(rows, []string{size(sizes.Layers), "layers"})
	}
	if sizes.Originals > 0 {
		rows = append(rows, []string{size(sizes.Originals), "originals: the same layers as the image has them, kept so that its digests stay the same"})
	}
	if sizes.CacheMounts > 0 {
		rows = append(rows, []string{size(sizes.CacheMounts), "cache mounts"})
	}
	return append(rows, []string{size(sizes.Total), "total"})
}
