package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/signal"
	"path"
	"strconv"
	"syscall"
	"time"

	"github.com/urfave/cli/v3"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/tools/images"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

func lsCommand() *cli.Command {
	recursive := &cli.BoolFlag{Name: "recursive", Aliases: []string{"R"}, Usage: "also list everything below the directory"}
	return &cli.Command{
		Name:        "ls",
		Usage:       "list a directory of a layer, an image or a cache",
		ArgsUsage:   "SOURCE [PATH]",
		Description: treeHelp + "  lazylayerd ls localhost:5000/app:cache /etc",
		Flags:       append(treeFlags(), cacheMountFlag(), recursive, jsonFlag()),
		Action:      withArguments(1, 2, ls),
	}
}

type listedFile struct {
	Name    string    `json:"name"`
	Type    string    `json:"type"`
	Mode    string    `json:"mode"`
	UID     uint32    `json:"uid"`
	GID     uint32    `json:"gid"`
	Size    int64     `json:"size"`
	ModTime time.Time `json:"modTime"`
	Target  string    `json:"target,omitempty"`
}

var fileTypes = map[uint32]string{
	unix.S_IFREG: "file", unix.S_IFDIR: "dir", unix.S_IFLNK: "symlink",
	unix.S_IFCHR: "char", unix.S_IFBLK: "block", unix.S_IFIFO: "fifo", unix.S_IFSOCK: "socket",
}

func ls(ctx context.Context, command *cli.Command) error {
	if mount, err := openCacheMount(ctx, command); err != nil {
		return err
	} else if mount != nil {
		return printListing(command, mount, images.Chain{Layers: []int{}})
	}
	return withRoot(ctx, command, func(root *images.Root) error { return printListing(command, root.Tree, root.Chain) })
}

type lister interface {
	List(name string) ([]fs.File, error)
}

func printListing(command *cli.Command, tree lister, chain images.Chain) error {
	listed, err := list(tree, command.Args().Get(1), "", command.Bool("recursive"))
	if err != nil {
		return err
	}
	if command.Bool("json") {
		return printJSON(struct {
			Files []listedFile `json:"files"`
			Chain images.Chain `json:"chain"`
		}{listed, chain})
	}
	printChain(chain)
	rows := make([][]string, len(listed))
	for i, f := range listed {
		if f.Target != "" {
			f.Name += " -> " + f.Target
		}
		owner := fmt.Sprintf("%d:%d", f.UID, f.GID)
		rows[i] = []string{f.Type, f.Mode, owner, strconv.FormatInt(f.Size, 10), f.ModTime.Format(time.DateTime), f.Name}
	}
	return printTable(rows)
}

// list returns the contents of dir, with prefix before each name. With isRecursive, each directory is followed by its contents.
func list(tree lister, dir, prefix string, isRecursive bool) ([]listedFile, error) {
	files, err := tree.List(dir)
	listed := []listedFile{}
	for _, f := range files {
		name, kind, mode := path.Join(prefix, f.Name), f.Mode&unix.S_IFMT, fmt.Sprintf("%04o", f.Mode&^unix.S_IFMT)
		listed = append(listed, listedFile{name, fileTypes[kind], mode, f.UID, f.GID, f.Size, f.ModTime.UTC(), f.Target})
		if isRecursive && kind == unix.S_IFDIR {
			below, err := list(tree, dir+"/"+f.Name, name, true)
			if err != nil {
				return nil, err
			}
			listed = append(listed, below...)
		}
	}
	return listed, err
}

func catCommand() *cli.Command {
	return &cli.Command{
		Name:        "cat",
		Usage:       "print a file of a layer, an image or a cache",
		ArgsUsage:   "SOURCE PATH",
		Description: treeHelp + "  lazylayerd cat localhost:5000/app:cache /etc/os-release",
		Flags:       append(treeFlags(), cacheMountFlag()),
		Action:      withArguments(2, 2, cat),
	}
}

func cat(ctx context.Context, command *cli.Command) error {
	signal.Ignore(syscall.SIGPIPE) // being killed by SIGPIPE would leave the temporary directory behind
	if mount, err := openCacheMount(ctx, command); err != nil {
		return err
	} else if mount != nil {
		return catFromMount(ctx, mount, command.Args().Get(1))
	}
	return withRoot(ctx, command, func(root *images.Root) error {
		file, err := root.Tree.Open(command.Args().Get(1))
		if err != nil {
			return err
		}
		// The first pass fetches and verifies, so that a failure leaves no partial output.
		buffer := make([]byte, 1<<20)
		for _, output := range []io.Writer{io.Discard, os.Stdout} {
			_, err := io.CopyBuffer(interruptible{ctx, output}, io.NewSectionReader(file, 0, file.Size()), buffer)
			if err != nil && !errors.Is(err, syscall.EPIPE) {
				return err
			}
		}
		return nil
	})
}

// catFromMount goes through a file, so that a failure leaves no partial output.
func catFromMount(ctx context.Context, mount *images.Mount, name string) error {
	file, err := scratch.File(os.TempDir())
	if err != nil {
		return err
	}
	defer file.Close()
	if err := mount.Copy(ctx, interruptible{ctx, file}, name); err != nil {
		return err
	}
	_, err = io.Copy(interruptible{ctx, os.Stdout}, io.NewSectionReader(file, 0, math.MaxInt64))
	if errors.Is(err, syscall.EPIPE) {
		return nil
	}
	return err
}

type interruptible struct {
	ctx    context.Context
	output io.Writer
}

func (w interruptible) Write(p []byte) (int, error) {
	if err := context.Cause(w.ctx); err != nil {
		return 0, err
	}
	return w.output.Write(p)
}
