package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/tools/images"
	"github.com/lazylayer/lazylayer/internal/util/printable"
)

const (
	sourceHelp = "SOURCE is a registry reference, the type=registry,ref=... or type=local,src=... text of a\n" +
		"pipeline, oci:DIR[:TAG], or a layer file."
	treeHelp = sourceHelp + " An image shows its merged root, and a cache its\n" +
		"longest chain. A LAYER is a number, a digest or a stage from `lazylayerd inspect`.\n\n"
)

// treeFlags returns the flags that withRoot reads.
func treeFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "chain", Usage: "show the chain that ends in `LAYER`"},
		&cli.StringFlag{Name: "layer", Usage: "show `LAYER` alone"},
		&cli.StringFlag{Name: "platform", Usage: "show an index's image for `PLATFORM` (default: this machine's)"},
		&cli.StringFlag{Name: "root", Usage: "keep fetched chunks in `DIR` (default: a temporary directory)"},
	}
}

// withChunkCache reads the flags that choose layers, and opens a chunk cache for as long as use runs.
func withChunkCache(command *cli.Command, use func(_ *fetch.Cache, _ images.OpenOptions, stopProgress func()) error) (err error) {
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
	return use(cache, images.OpenOptions{
		Platform: command.String("platform"), Top: cmp.Or(command.String("chain"), command.String("layer")), Alone: command.String("layer") != "", Progress: progress,
	}, stop)
}

// withRoot opens the command's first argument for as long as use runs.
func withRoot(ctx context.Context, command *cli.Command, use func(*images.Root) error) error {
	return withChunkCache(command, func(cache *fetch.Cache, options images.OpenOptions, stopProgress func()) error {
		root, err := images.Open(ctx, command.Args().First(), cache, options)
		if stopProgress(); err != nil {
			return err
		}
		defer root.Close()
		return use(root)
	})
}

// printChain says which layers are shown. It writes to standard error, so that the output stays the same for scripts.
// It prints nothing for an image or a file that is shown whole.
func printChain(chain images.Chain) {
	if len(chain.Layers) == 0 || chain.Step == "" && chain.OtherChains == 0 {
		return
	}
	line := fmt.Sprintf("showing layer %d", chain.Layers[len(chain.Layers)-1])
	if len(chain.Layers) > 1 {
		line = fmt.Sprintf("showing the chain of %d layers that ends in layer %d", len(chain.Layers), chain.Layers[len(chain.Layers)-1])
	}
	if chain.Step != "" {
		line += ", from " + printable.Text(chain.Step)
	}
	if chain.OtherChains > 0 {
		line += "; --chain selects another layer or stage"
	}
	fmt.Fprintln(os.Stderr, line)
}
