package main

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"strconv"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/tools/images"
	"github.com/lazylayer/lazylayer/internal/util/printable"
)

func duCommand() *cli.Command {
	return &cli.Command{
		Name:      "du",
		Usage:     "show which directories and files take the room in a cache or an image",
		ArgsUsage: "SOURCE [PATH]",
		Description: sourceHelp + "\n" +
			"Every layer counts, so files that a later step deletes are included. UNREAD is the share that\n" +
			"no RUN step has read after a hit, according to the cache's access profiles.\n\n" +
			"  lazylayerd du type=registry,ref=localhost:5000/app:cache /usr",
		Flags: []cli.Flag{
			numberFlag("top", "show the `N` largest directories, and as many files", 10, 1, math.MaxInt),
			textFlag("chain", "count only the chain that ends in `LAYER`, or that of a stage"),
			textFlag("layer", "count only `LAYER`"),
			textFlag("platform", "count only an index's image for `PLATFORM`"),
			cacheMountFlag(),
			jsonFlag(),
		},
		Action: withArguments(1, 2, du),
	}
}

func du(ctx context.Context, command *cli.Command) error {
	mount, err := chosenCacheMount(command)
	if err != nil {
		return err
	}
	var usage images.Usage
	err = withChunkCache(command, func(cache *fetch.Cache, options images.OpenOptions, stopProgress func()) (err error) {
		defer stopProgress()
		options.Mount = mount
		usage, err = images.MeasureUsage(ctx, command.Args().First(), command.Args().Get(1), command.Int("top"), cache, options)
		return err
	})
	if err != nil {
		return err
	} else if command.Bool("json") {
		return printJSON(usage)
	}
	row := func(room images.Room, rest ...string) []string {
		unread := "-"
		if usage.HasReads && room.StoredSize > 0 {
			unread = fmt.Sprintf("%d%%", room.UnreadSize*100/room.StoredSize)
		}
		return append([]string{size(room.StoredSize), size(room.Size), unread}, rest...)
	}
	dirs := [][]string{{"STORED", "SIZE", "UNREAD", "FILES", "DIRECTORY"}}
	for _, dir := range append([]images.Room{usage.Total}, usage.Directories...) {
		dirs = append(dirs, row(dir, strconv.Itoa(dir.Files), dir.Path))
	}
	files := [][]string{{"STORED", "SIZE", "UNREAD", "LAYER", "FILE", "STEP"}}
	for _, file := range usage.Files {
		layer := "-"
		if mount == "" {
			layer = strconv.Itoa(file.Layer)
		}
		files = append(files, row(file, layer, file.Path, printable.Short(cmp.Or(file.Step, "-"))))
	}
	return printTables(dirs, files, mountRows(usage.CacheMounts), sizeRows(usage.Sizes))
}
