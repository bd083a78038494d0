package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/tools/images"
	"github.com/lazylayer/lazylayer/internal/util/printable"
)

func mountCommand() *cli.Command {
	return &cli.Command{
		Name:        "mount",
		Usage:       "mount a layer, an image or a cache read-only, until SIGINT or SIGTERM",
		ArgsUsage:   "SOURCE DIR",
		Description: treeHelp + "  lazylayerd mount localhost:5000/app:cache ./mnt",
		Flags:       treeFlags(),
		Action:      withArguments(2, 2, mount),
	}
}

func mount(ctx context.Context, command *cli.Command) error {
	dir := command.Args().Get(1)
	if info, err := os.Stat(dir); err != nil {
		return fmt.Errorf("mount point: %w", err)
	} else if !info.IsDir() {
		return fmt.Errorf("mount point %s is not a directory", dir)
	}
	// Looking up the chunk cache or the source through our own mount would deadlock.
	for _, path := range []string{cmp.Or(command.String("root"), os.TempDir()), images.PathOf(command.Args().First())} {
		if inside, err := isInside(path, dir); path != "" && (err != nil || inside) {
			const problem = "which holds the source or its chunks (see --root), lies under the mount point"
			return cmp.Or(err, fmt.Errorf("%s, %s", path, problem))
		}
	}
	return withRoot(ctx, command, func(root *images.Root) error {
		server, err := fs.Mount(dir, root.Tree, fs.MountOptions{OnReadError: printError})
		if err != nil {
			return err
		}
		printChain(root.Chain)
		fmt.Fprintf(os.Stderr, "mounted at %s; Ctrl-C unmounts\n", printable.Text(dir))
		select {
		case <-ctx.Done():
			return server.Unmount()
		case <-server.Done():
			return nil
		}
	})
}

func isInside(path, dir string) (bool, error) {
	path, pathErr := filepath.Abs(path)
	dir, dirErr := filepath.Abs(dir)
	relative, err := filepath.Rel(dir, path)
	return filepath.IsLocal(relative), errors.Join(pathErr, dirErr, err)
}
