package main

import (
	"cmp"
	"context"
	"errors"
	"os"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/tools/images"
)

const (
	sourceHelp = "SOURCE is a layer file, oci:DIR[:TAG] or a registry reference."
	treeHelp   = sourceHelp + " An image shows its merged root, and a\n" +
		"cache its longest chain. A LAYER is a number or a digest from `lazylayerd inspect`.\n\n"
)

// treeFlags go with withTree.
func treeFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "chain", Usage: "show the chain that ends in `LAYER`"},
		&cli.StringFlag{Name: "layer", Usage: "show `LAYER` alone"},
		&cli.StringFlag{Name: "platform", Usage: "show an index's image for `PLATFORM` (default: this machine's)"},
		&cli.StringFlag{Name: "root", Usage: "keep fetched chunks in `DIR` (default: a temporary directory)"},
	}
}

// withTree opens the command's first argument for as long as use runs.
func withTree(ctx context.Context, command *cli.Command, use func(*fs.Tree) error) (err error) {
	if command.String("chain") != "" && command.String("layer") != "" {
		return usageError(command, errors.New("--chain and --layer exclude each other"))
	}
	stateDir := command.String("root")
	if stateDir == "" {
		if stateDir, err = os.MkdirTemp("", "lazylayer-chunks-"); err != nil {
			return err
		}
		defer os.RemoveAll(stateDir)
	}
	cache, err := fetch.OpenCache(stateDir, 0)
	if err != nil {
		return err
	}
	defer cache.Close()
	progress, stop := showProgress("downloading layers without an index")
	root, err := images.Open(ctx, command.Args().First(), cache, images.OpenOptions{
		Platform: command.String("platform"), Top: cmp.Or(command.String("chain"), command.String("layer")), Alone: command.String("layer") != "", Progress: progress,
	})
	stop()
	if err != nil {
		return err
	}
	defer root.Close()
	return use(root.Tree)
}
