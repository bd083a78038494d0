// Package buildkitwire is the two ways to start lazy layers: inside BuildKit's daemon, and as a
// snapshotter for an unmodified buildkitd or containerd. BuildKit is linked in unpatched.
//
// Both start the running binary again to serve FUSE, so a program that offers either
// command must offer [MountServerCommand] too, at its top level.
package buildkitwire

import (
	"context"
	"fmt"

	"github.com/moby/buildkit/util/appcontext"
	"github.com/moby/buildkit/util/profiler"
	"github.com/moby/buildkit/version"
	prometheusclient "github.com/prometheus/client_golang/prometheus"
	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/buildkitd"
	"github.com/lazylayer/lazylayer/internal/account"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	mountserver "github.com/lazylayer/lazylayer/internal/mountd/server"
)

// DaemonCommand returns the buildkitd command of a lazylayerd with the given version.
func DaemonCommand(ownVersion string) *cli.Command {
	compat.AdoptBuildKitVersion()
	command := &cli.Command{
		Name:  "buildkitd",
		Usage: "run BuildKit's daemon with lazy layers built in",
		Description: "It takes buildkitd's flags and buildkitd.toml. A link to lazylayerd that is named buildkitd runs it too.\n" +
			"LAZYLAYER_LAZY=off makes it extract layers as stock does.\n\n" +
			"  rootlesskit lazylayerd buildkitd --addr unix://$XDG_RUNTIME_DIR/buildkit/buildkitd.sock",
		DisableSliceFlagSeparator: true,
		Flags:                     buildkitd.Flags(settingsFlags()...),
		Action: func(_ context.Context, command *cli.Command) error {
			if command.Bool("version") {
				ours := "(lazylayerd " + ownVersion + ")"
				_, err := fmt.Fprintln(command.Root().Writer, "buildkitd", version.Package, version.Version, ours)
				return err
			}
			return runDaemon(appcontext.Context(), command)
		},
	}
	profiler.Attach(command)
	return command
}

func runDaemon(ctx context.Context, command *cli.Command) error {
	cfg, warnings, err := buildkitd.LoadConfig(command)
	if err != nil {
		return err
	}
	own, err := daemonSettings(command)
	if err != nil {
		return err
	}
	return buildkitd.Run(ctx, command, cfg, warnings, own.newExtension)
}

// MountServerCommand returns the hidden command that runs the FUSE server. The daemon and the snapshotter start it as a
// child process.
func MountServerCommand() *cli.Command {
	return &cli.Command{
		Name:   protocol.Command,
		Hidden: true,
		Action: func(_ context.Context, command *cli.Command) error {
			return mountserver.Serve(command.Args().Get(0), command.Args().Get(1), compat.NewFileHash)
		},
	}
}

// startTable creates the table of layer states, and serves it as metrics and on a socket in the state directory.
func startTable(stateDir string, started *buildkitd.Closers) (*layer.Table, error) {
	table := layer.NewTable()
	stop, err := account.ServeIn(stateDir, table)
	if err != nil {
		return nil, fmt.Errorf("serving the status: %w", err)
	}
	started.Add(stop)
	return table, prometheusclient.Register(account.Metrics{Table: table})
}
