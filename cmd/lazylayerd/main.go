// Command lazylayerd is BuildKit's daemon with lazy cache layers, and the tools
// to make and look into such layers.
//
// It starts itself again for its hidden commands, through /proc/self/exe. Text from
// layers and registries must go through printable.Text on its way to a terminal.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/sirupsen/logrus"
	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/buildkitwire"
	"github.com/lazylayer/lazylayer/internal/compat"
)

const (
	exitFailed = 1
	exitUsage  = 2
)

func main() {
	arguments := os.Args
	if isCompletingPastFlags(arguments) {
		return
	}
	if filepath.Base(arguments[0]) == "buildkitd" {
		arguments = append([]string{"lazylayerd", "buildkitd"}, arguments[1:]...)
	}
	//nolint:errorlint // a child process that failed deep inside has an exit code too
	switch err := rootCommand().Run(context.Background(), arguments).(type) {
	case nil:
	case *exec.ExitError: // the snapshotter's COMMAND has already printed its own error
		os.Exit(max(err.ExitCode(), exitFailed))
	case cli.ExitCoder:
		printError(err)
		os.Exit(exitUsage)
	default:
		printError(err)
		os.Exit(exitFailed)
	}
}

func rootCommand() *cli.Command {
	root := &cli.Command{
		Name:  "lazylayerd",
		Usage: "BuildKit that mounts cache layers instead of extracting them",
		Description: "Run `lazylayerd buildkitd` in place of buildkitd, and export caches with compression=zstd:chunked.\n\n" +
			"  lazylayerd doctor\n" +
			"  rootlesskit lazylayerd buildkitd",
		Version:                         fmt.Sprintf("%s (BuildKit %s)", ownVersion(), compat.BuildKitVersion()),
		DisableSliceFlagSeparator:       true,
		EnableShellCompletion:           true,
		ConfigureShellCompletionCommand: describeCompletion,
		Commands: []*cli.Command{
			buildkitwire.DaemonCommand(ownVersion()), buildkitwire.SnapshotterCommand(),
			convertCommand(), mountCommand(), lsCommand(), catCommand(), inspectCommand(), duCommand(), verifyCommand(),
			statusCommand(), doctorCommand(), historyCommand(), relayCommand(),
			buildkitwire.MountServerCommand(), probeCommand(),
		},
		ExitErrHandler: func(context.Context, *cli.Command, error) {}, // main prints and exits
		Action:         needsCommand,
	}
	_ = root.Walk(adoptConventions)
	return root
}

// adoptConventions never fails.
func adoptConventions(command *cli.Command) error {
	command.ShellComplete = complete
	command.OnUsageError = func(_ context.Context, command *cli.Command, err error, _ bool) error {
		return usageError(command, err)
	}
	return nil
}

func needsCommand(_ context.Context, command *cli.Command) error {
	if command.Args().Present() {
		return usageError(command, fmt.Errorf("there is no command %q", command.Args().First()))
	}
	return usageError(command, errors.New("a command is needed"))
}

func usageError(command *cli.Command, err error) error {
	return cli.Exit(fmt.Sprintf("%v; see `%s --help`", err, command.FullName()), exitUsage)
}

// withArguments checks the number of arguments, and then runs a tool until it finishes or a signal stops it.
func withArguments(least, most int, run cli.ActionFunc) cli.ActionFunc {
	return func(ctx context.Context, command *cli.Command) error {
		if command.NArg() < least || command.NArg() > most {
			return usageError(command, fmt.Errorf("%s takes %s", command.Name, cmp.Or(command.ArgsUsage, "only flags")))
		}
		logrus.SetOutput(io.Discard) // containerd's log lines only repeat its errors
		ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM)
		defer stop()
		context.AfterFunc(ctx, stop) // a second signal ends the process immediately
		return run(ctx, command)
	}
}
