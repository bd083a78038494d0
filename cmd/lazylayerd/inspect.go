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
	return []cli.Flag{textFlag("platform", "take only an index's image for `PLATFORM`"), jsonFlag()}
}

func inspectCommand() *cli.Command {
	return &cli.Command{
		Name:      "inspect",
		Usage:     "show a cache's jobs, stages and steps with their sizes, and whether each layer can be lazy",
		ArgsUsage: "SOURCE",
		Description: sourceHelp + "\n" +
			"An image, or a cache that names no steps, is shown by its layers. Only indexes are fetched.\n" +
			"A layer without an index is downloaded only if the answer for another layer depends on it.\n\n" +
			"  lazylayerd inspect type=registry,ref=localhost:5000/app:cache",
		Flags:  append(everyLayerFlags(), switchFlag("layers", "show a row for each layer, and not for each step")),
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
		return printTables(layerRows(found.Layers), jobRows(found.Jobs), mountRows(found.CacheMounts), sizeRows(found.Sizes))
	default:
		return printTables(stepRows(found), jobRows(found.Jobs), mountRows(found.CacheMounts), sizeRows(found.Sizes))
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
		if l.OfCacheMount {
			continue
		}
		number, parent, platform := strconv.Itoa(l.Number), "-", cmp.Or(l.Platform, "-")
		if l.Parent != 0 {
			parent = strconv.Itoa(l.Parent)
		}
		rows = append(rows, []string{number, parent, shortDigest(l.Digest), platform, size(l.Size), l.Format, laziness(l)})
	}
	return rows
}

func stepRows(found images.Inspection) [][]string {
	stageOf := func(step images.InspectedStep) string {
		stage := "stage " + printable.Short(cmp.Or(step.StageName(), "(none)"))
		if len(found.Jobs) > 1 {
			stage += " of job " + printable.Short(string(step.Job))
		}
		return stage
	}
	stageSizes, unnamed := map[string]int64{}, found.Sizes.Layers
	for _, step := range found.Steps {
		stageSizes[stageOf(step)] += step.Size
		unnamed -= step.Size
	}
	rows := [][]string{{"SIZE", "LAYER", "STEP", "LAZY"}}
	for i, step := range found.Steps {
		name, stage := printable.Short(step.Name()), stageOf(step)
		if len(stageSizes) > 1 {
			name = "  " + name
			if i == 0 || stageOf(found.Steps[i-1]) != stage {
				rows = append(rows, []string{size(stageSizes[stage]), "-", stage, "-"})
			}
		}
		shown := step.Top
		if at := slices.IndexFunc(step.Layers, func(number int) bool { return !found.Layers[number-1].Lazy }); at >= 0 {
			shown = step.Layers[at]
		}
		rows = append(rows, []string{size(step.Size), strconv.Itoa(step.Top), name, laziness(found.Layers[shown-1])})
	}
	if unnamed > 0 {
		rows = append(rows, []string{size(unnamed), "-", "layers of earlier builds, or of no listed step; see --layers", "-"})
	}
	return rows
}

// jobRows returns no rows if there are no jobs.
func jobRows(jobs []images.InspectedJob) (rows [][]string) {
	if len(jobs) > 0 {
		rows = [][]string{{"JOB", "NAME", "BUILDS", "SIZE", "ITS OWN", "LAST USED"}}
	}
	for _, job := range jobs {
		used := job.Used.Format(time.RFC3339)
		if job.HasFailed {
			used += " (failed)"
		}
		id, name := printable.Short(cmp.Or(string(job.ID), "-")), printable.Short(cmp.Or(job.Name, "(from another builder)"))
		rows = append(rows, []string{id, name, strconv.Itoa(job.Builds), size(job.Size), size(job.OwnSize), used})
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
		files, blobs := strconv.Itoa(m.Files), strconv.Itoa(len(m.Blobs))
		rows = append(rows, []string{m.ID, owner, files, size(m.Size), size(m.StoredSize), blobs, m.Used.Format(time.RFC3339)})
	}
	return rows
}

func sizeRows(sizes images.Sizes) (rows [][]string) {
	if sizes.Total > sizes.Layers {
		rows = append(rows, []string{size(sizes.Layers), "layers"})
	}
	if sizes.Originals > 0 {
		const what = "originals: the same layers as the image has them, kept so that its digests stay the same"
		rows = append(rows, []string{size(sizes.Originals), what})
	}
	if sizes.CacheMounts > 0 {
		rows = append(rows, []string{size(sizes.CacheMounts), "cache mounts"})
	}
	return append(rows, []string{size(sizes.Total), "total"})
}
