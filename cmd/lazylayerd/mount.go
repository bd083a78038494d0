package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/buildkitwire/images"
	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
)

func mountCommand() *cli.Command {
	return &cli.Command{
		Name:      "mount",
		Usage:     "mount a layer, an image or a cache read-only, until SIGINT or SIGTERM",
		ArgsUsage: "SOURCE DIR",
		Description: "SOURCE is a zstd:chunked layer file or a registry reference. An image shows its merged root,\n" +
			"a cache its longest chain. Only what is read is fetched.\n\n" +
			"  lazylayerd mount localhost:5000/app:cache ./mnt",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "root", Usage: "keep fetched chunks in `DIR` (default: a temporary directory)"},
		},
		Action: withTwoArguments(mount),
	}
}

func mount(ctx context.Context, command *cli.Command, source, dir string) (err error) {
	if info, err := os.Stat(dir); err != nil {
		return fmt.Errorf("mount point: %w", err)
	} else if !info.IsDir() {
		return fmt.Errorf("mount point %s is not a directory", dir)
	}
	stateDir := command.String("root")
	if stateDir == "" {
		if stateDir, err = os.MkdirTemp("", "lazylayer-mount-"); err != nil {
			return err
		}
		defer os.RemoveAll(stateDir)
	}
	// Looking the cache up through our own mount would deadlock.
	if inside, err := isInside(stateDir, dir); err != nil || inside {
		return cmp.Or(err, fmt.Errorf("the chunks' directory %s lies under the mount point: choose another with --root", stateDir))
	}
	cache, err := fetch.OpenCache(stateDir, 0)
	if err != nil {
		return err
	}
	defer cache.Close()
	root, err := images.Open(ctx, source, cache)
	if err != nil {
		return err
	}
	defer root.Close()
	server, err := fs.Mount(dir, root.Tree, fs.MountOptions{OnReadError: printError})
	if err != nil {
		return err
	}
	fmt.Fprintf(os.Stderr, "mounted at %s; Ctrl-C unmounts\n", dir)
	select {
	case <-ctx.Done():
		return server.Unmount()
	case <-server.Done():
		return nil
	}
}

func isInside(path, dir string) (bool, error) {
	path, pathErr := filepath.Abs(path)
	dir, dirErr := filepath.Abs(dir)
	relative, err := filepath.Rel(dir, path)
	return filepath.IsLocal(relative), errors.Join(pathErr, dirErr, err)
}
