// Command lazylayerd is BuildKit's daemon with lazy cache layers, and the tools
// to make and look into such layers.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"unicode"

	"github.com/sirupsen/logrus"
	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/buildkitwire/daemon"
)

const (
	exitFailed = 1
	exitUsage  = 2
)

func main() {
	arguments := os.Args
	if filepath.Base(arguments[0]) == "buildkitd" {
		arguments = append([]string{"lazylayerd", "buildkitd"}, arguments[1:]...)
	}
	if err := rootCommand().Run(context.Background(), arguments); err != nil {
		printError(err)
		// Not errors.As: a failed child process has an exit code too.
		if _, isUsage := err.(cli.ExitCoder); isUsage { //nolint:errorlint // see above
			os.Exit(exitUsage)
		}
		os.Exit(exitFailed)
	}
}

func rootCommand() *cli.Command {
	root := &cli.Command{
		Name:                      "lazylayerd",
		Usage:                     "BuildKit that mounts cache layers instead of extracting them",
		DisableSliceFlagSeparator: true,
		Commands:                  []*cli.Command{daemon.Command(), convertCommand(), mountCommand(), daemon.MountServerCommand()},
		ExitErrHandler:            func(context.Context, *cli.Command, error) {}, // main prints and exits
		Action: func(_ context.Context, command *cli.Command) error {
			if command.Args().Present() {
				return usageError(command, fmt.Errorf("there is no command %q", command.Args().First()))
			}
			return usageError(command, errors.New("a command is needed"))
		},
	}
	for _, command := range append(root.Commands, root) {
		command.OnUsageError = func(_ context.Context, command *cli.Command, err error, _ bool) error {
			return usageError(command, err)
		}
	}
	return root
}

func usageError(command *cli.Command, err error) error {
	return cli.Exit(fmt.Sprintf("%v; see `%s --help`", err, command.FullName()), exitUsage)
}

// withTwoArguments runs a tool until it is done or a signal stops it.
func withTwoArguments(run func(ctx context.Context, command *cli.Command, first, second string) error) cli.ActionFunc {
	return func(ctx context.Context, command *cli.Command) error {
		if command.NArg() != 2 {
			return usageError(command, fmt.Errorf("%s takes %s", command.Name, command.ArgsUsage))
		}
		logrus.SetOutput(io.Discard) // containerd logs what its errors say anyway
		ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM)
		defer stop()
		return run(ctx, command, command.Args().Get(0), command.Args().Get(1))
	}
}

// printError writes one line, in which nothing from a layer or a registry can
// act on the terminal.
func printError(err error) {
	var line strings.Builder
	for _, r := range strings.ReplaceAll(err.Error(), "\n", "; ") {
		if unicode.IsPrint(r) {
			line.WriteRune(r)
		} else {
			line.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	fmt.Fprintln(os.Stderr, "lazylayerd:", line.String())
}
