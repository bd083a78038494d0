// Package daemon is buildkitd with lazy layers built in: BuildKit, unpatched,
// put together with our snapshotter and our cache backends. It also runs that
// snapshotter alone, for an unmodified buildkitd or containerd.
//
// The daemon starts the running binary again to serve FUSE, so a program that
// offers either command must offer [MountServerCommand] too, at its top level.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/moby/buildkit/util/appcontext"
	"github.com/moby/buildkit/util/cachedigest"
	"github.com/moby/buildkit/util/profiler"
	"github.com/moby/buildkit/version"
	"github.com/sirupsen/logrus"
	fscopy "github.com/tonistiigi/fsutil/copy"
	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
)

const exitUsage = 2

// Command returns the buildkitd command of a lazylayerd with the given version.
func Command(ownVersion string) *cli.Command {
	adoptBuildKitVersion()
	command := &cli.Command{
		Name:  "buildkitd",
		Usage: "run BuildKit's daemon with lazy layers built in",
		Description: "It takes buildkitd's flags and buildkitd.toml. A link to lazylayerd that is named buildkitd runs it too.\n" +
			"LAZYLAYER_LAZY=off makes it extract layers as stock does.\n\n" +
			"  rootlesskit lazylayerd buildkitd --addr unix://$XDG_RUNTIME_DIR/buildkit/buildkitd.sock",
		DisableSliceFlagSeparator: true,
		Flags:                     flags(),
		Action: func(_ context.Context, command *cli.Command) error {
			if command.Bool("version") {
				_, err := fmt.Fprintln(command.Root().Writer, "buildkitd", version.Package, version.Version, "(lazylayerd "+ownVersion+")")
				return err
			}
			if command.Args().Present() {
				return cli.Exit(fmt.Sprintf("buildkitd takes only flags, and not %q", command.Args().First()), exitUsage)
			}
			return run(appcontext.Context(), command)
		},
	}
	profiler.Attach(command)
	return command
}

// MountServerCommand returns the hidden command that the daemon runs as its child.
func MountServerCommand() *cli.Command {
	return &cli.Command{
		Name:   mountserver.Command,
		Hidden: true,
		Action: func(_ context.Context, command *cli.Command) error {
			return mountserver.Serve(command.Args().Get(0), command.Args().Get(1))
		},
	}
}

func run(ctx context.Context, command *cli.Command) (err error) {
	cfg, err := loadConfig(command)
	if err != nil {
		return err
	}
	own, err := daemonSettings(command)
	if err != nil {
		return err
	}
	if os.Geteuid() != 0 {
		return errors.New("buildkitd must run as root, or as the root of a user namespace: try `rootlesskit lazylayerd buildkitd`")
	}
	if err := applyProcessSettings(cfg); err != nil {
		return err
	}
	// Files in snapshots get exactly the modes that BuildKit asks for.
	syscall.Umask(0)
	fscopy.UmaskIsZero = true

	// A short build would otherwise collect its small heap a dozen times.
	headroom := make([]byte, 16<<20)
	defer runtime.KeepAlive(headroom)

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var started closers
	defer func() { err = errors.Join(err, started.close()) }()
	if err := lockState(cfg.Root, "buildkitd", &started); err != nil {
		return err
	}
	if command.Bool(saveCacheDebugFlag) {
		db, err := cachedigest.NewDB(filepath.Join(cfg.Root, "cache-debug.db"))
		if err != nil {
			return err
		}
		cachedigest.SetDefaultDB(db)
		started.add(db.Close)
	}
	// Clients that connect early wait in the backlog while the rest starts.
	listeners, err := listenAll(cfg.GRPC, &started)
	if err != nil {
		return err
	}
	telemetry, err := startTelemetry(ctx, cfg, &started)
	if err != nil {
		return err
	}
	builder, err := newBuilder(ctx, cfg, own, telemetry, &started)
	if err != nil {
		return err
	}

	server := newGRPCServer(builder, telemetry)
	failed := make(chan error, len(listeners))
	for _, listener := range listeners {
		logrus.Infof("running server on %s", listener.Addr())
		go func() { failed <- server.Serve(listener) }()
	}
	_, _ = systemd.SdNotify(false, systemd.SdNotifyReady)
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	logrus.Info("stopping server")
	_, _ = systemd.SdNotify(false, systemd.SdNotifyStopping)
	stop()
	defer context.AfterFunc(appcontext.Shutdown(), server.Stop)() // a second signal does not wait for builds
	server.GracefulStop()
	return err
}
