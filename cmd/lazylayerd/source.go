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
		textFlag("chain", "show the chain that ends in `LAYER`"),
		textFlag("layer", "show `LAYER` alone"),
		textFlag("platform", "show an index's image for `PLATFORM` (default: this machine's)"),
		textFlag("root", "keep fetched chunks in `DIR` (default: a temporary directory)"),
	}
}

func cacheMountFlag() cli.Flag {
	return textFlag("mount", "look inside the cache mount with this `ID` or target, instead of the layers")
}

// chosenCacheMount returns the value of cacheMountFlag.
func chosenCacheMount(command *cli.Command) (string, error) {
	name := command.String("mount")
	if name != "" && cmp.Or(command.String("chain"), command.String("layer"), command.String("platform")) != "" {
		return "", usageError(command, errors.New("--mount excludes --chain, --layer and --platform"))
	}
	return name, nil
}

// openCacheMount returns nil if the command has no --mount.
func openCacheMount(ctx context.Context, command *cli.Command) (*images.Mount, error) {
	name, err := chosenCacheMount(command)
	if name == "" {
		return nil, err
	}
	return images.OpenMount(ctx, command.Args().First(), name)
}

// withChunkCache reads the flags that choose layers, and opens a chunk cache for as long as use runs.
func withChunkCache(command *cli.Command, use func(_ *fetch.Cache, _ images.OpenOptions, stopProgress func()) error) error {
	chain, layer := command.String("chain"), command.String("layer")
	if chain != "" && layer != "" {
		return usageError(command, errors.New("--chain and --layer exclude each other"))
	}
	stateDir := command.String("root")
	if stateDir == "" {
		temporary, err := os.MkdirTemp("", "lazylayer-chunks-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(temporary)
		stateDir = temporary
	}
	cache, err := fetch.OpenCache(stateDir, 0)
	if err != nil {
		return err
	}
	defer cache.Close()
	progress, stop := showProgress("downloading layers without an index")
	platform, top := command.String("platform"), cmp.Or(chain, layer)
	return use(cache, images.OpenOptions{Platform: platform, Top: top, Alone: layer != "", Progress: progress}, stop)
}

// withRoot opens the command's first argument for as long as use runs.
func withRoot(ctx context.Context, command *cli.Command, use func(*images.Root) error) error {
	return withChunkCache(command, func(cache *fetch.Cache, options images.OpenOptions, stopProgress func()) error {
		root, err := images.Open(ctx, command.Args().First(), cache, options)
		stopProgress()
		if err != nil {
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
	top := chain.Layers[len(chain.Layers)-1]
	line := fmt.Sprintf("showing layer %d", top)
	if len(chain.Layers) > 1 {
		line = fmt.Sprintf("showing the chain of %d layers that ends in layer %d", len(chain.Layers), top)
	}
	if chain.Step != "" {
		line += ", from " + printable.Text(chain.Step)
	}
	if chain.OtherChains > 0 {
		line += "; --chain selects another layer or stage"
	}
	fmt.Fprintln(os.Stderr, line)
}
