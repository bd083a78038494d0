package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/tools/images"
)

func convertCommand() *cli.Command {
	return &cli.Command{
		Name:      "convert",
		Usage:     "rewrite a layer, an image or a cache as zstd:chunked",
		ArgsUsage: "SOURCE DEST",
		Description: "SOURCE and DEST are both layer files, or each a registry reference or oci:DIR[:TAG].\n" +
			"Diff IDs do not change. Prints the digest of the result.\n\n" +
			"  lazylayerd convert layer.tar.gz layer.tar.zst\n" +
			"  lazylayerd convert oci:./cache localhost:5000/app:cache",
		Flags: []cli.Flag{
			numberFlag("compression-level", "zstd `LEVEL`, from 1 to 22", index.DefaultLevel, 1, 22),
			&cli.StringFlag{
				Name: "annotations", Usage: "announce an image's indexes to `READER`: podman or stargz",
				Value: "podman", Validator: checkAnnotations,
			},
			jsonFlag(),
		},
		Action: withArguments(2, 2, convert),
	}
}

func checkAnnotations(reader string) error {
	if reader != "podman" && reader != "stargz" {
		return errors.New("it must be podman or stargz")
	}
	return nil
}

func convert(ctx context.Context, command *cli.Command) error {
	progress, stop := showProgress("converting")
	result, err := images.Convert(ctx, command.Args().Get(0), command.Args().Get(1), images.ConvertOptions{
		Level: command.Int("compression-level"), ForStargz: command.String("annotations") == "stargz", Progress: progress,
	})
	stop()
	if err != nil {
		return err
	}
	if command.Bool("json") {
		return printJSON(map[string]any{"digest": result})
	}
	_, err = fmt.Println(result)
	return err
}
