package buildkitwire

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	snapshotsapi "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/contrib/snapshotservice"
	"github.com/containerd/containerd/v2/plugins/snapshots/overlay/overlayutils"
	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/sirupsen/logrus"
	"github.com/urfave/cli/v3"
	"google.golang.org/grpc"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/buildkitd"
	"github.com/lazylayer/lazylayer/internal/account"
	"github.com/lazylayer/lazylayer/internal/oci/stores"
	"github.com/lazylayer/lazylayer/internal/snapshot"
	"github.com/lazylayer/lazylayer/internal/snapshot/proxyplugin"
	"github.com/lazylayer/lazylayer/internal/util/sockets"
)

// SnapshotterCommand returns the snapshotter command. If its COMMAND argument fails, it returns that process's
// *exec.ExitError unwrapped.
func SnapshotterCommand() *cli.Command {
	return &cli.Command{
		Name:      "snapshotter",
		Usage:     "serve lazy layers to an unmodified buildkitd or containerd",
		ArgsUsage: "[-- COMMAND...]",
		Description: "With COMMAND, runs it once the socket is up, and ends with it and its exit status.\n\n" +
			"  rootlesskit lazylayerd snapshotter --address $XDG_RUNTIME_DIR/lazylayer.sock --root ~/.local/share/lazylayer -- \\\n" +
			"    buildkitd --oci-worker-snapshotter=stargz --oci-worker-proxy-snapshotter-path=$XDG_RUNTIME_DIR/lazylayer.sock",
		StopOnNthArg: new(1),
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "address", Usage: "listen on the unix socket `SOCK`"},
			&cli.StringFlag{Name: "root", Usage: "keep state in `DIR`"},
			&cli.StringFlag{
				Name:  buildkitd.ConfigFlag,
				Usage: "take mirrors and TLS settings of registries from the buildkitd.toml in `FILE`",
			},
			&cli.StringFlag{Name: "debugaddr", Usage: "serve profiles and metrics on `ADDRESS`"},
			cacheSizeFlag(),
			&cli.BoolFlag{
				Name:  "trust-diff-ids",
				Usage: "mount lazily for containerd too; an image that lies can then change another's layers",
			},
		},
		Action: func(_ context.Context, command *cli.Command) error {
			if command.String("address") == "" || command.String("root") == "" {
				return usageError("snapshotter needs --address SOCK and --root DIR; see `lazylayerd snapshotter --help`")
			}
			var started buildkitd.Closers
			err := runSnapshotter(command, &started)
			if closeErr := started.Close(); closeErr != nil {
				return errors.Join(err, closeErr)
			}
			return err
		},
	}
}

func runSnapshotter(command *cli.Command, started *buildkitd.Closers) error {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	logrus.SetFormatter(&logrus.TextFormatter{FullTimestamp: true})
	umask := syscall.Umask(0o022) // a snapshot's root must be open to every user of a container
	options, err := snapshotterOptions(command, started)
	if err != nil {
		return err
	}
	listener, err := sockets.ListenPrivately(strings.TrimPrefix(command.String("address"), "unix://"))
	if err != nil {
		return fmt.Errorf("listening on %q: %w", command.String("address"), err)
	}
	defer listener.Close()
	snapshotter, err := proxyplugin.New(options)
	if err != nil {
		return err
	}
	started.Add(snapshotter.Close)
	if err := buildkitd.ServeDebug(command.String("debugaddr"), started); err != nil {
		return err
	}
	server := grpc.NewServer()
	snapshotsapi.RegisterSnapshotsServer(server, snapshotservice.FromSnapshotter(snapshotter))
	account.RegisterStatus(server, options.Table)
	defer server.Stop()

	var client *exec.Cmd
	if command.Args().Present() {
		runtime.LockOSThread() // Pdeathsig is tied to the thread that forked
		if client, err = startClient(command.Args().Slice(), umask); err != nil {
			return err
		}
	}
	go func() { _ = server.Serve(listener) }()
	logrus.Infof("running snapshotter on %s", listener.Addr())
	if client == nil {
		_, _ = systemd.SdNotify(false, systemd.SdNotifyReady)
		<-signals
		return nil
	}
	go func() {
		for received := range signals {
			_ = client.Process.Signal(received)
		}
	}()
	return client.Wait()
}

func snapshotterOptions(command *cli.Command, started *buildkitd.Closers) (options proxyplugin.Options, err error) {
	cfg := &config.Config{}
	if path := command.String(buildkitd.ConfigFlag); path != "" {
		text, err := os.ReadFile(path)
		var warnings buildkitd.Warnings
		if err == nil {
			cfg, warnings, err = buildkitd.ParseConfig(text)
		}
		if err != nil {
			return options, fmt.Errorf("--%s %s: %w", buildkitd.ConfigFlag, path, err)
		}
		warnings.Log()
	}
	own, err := layerSettings(command)
	if err != nil {
		return options, err
	}
	if os.Geteuid() != 0 {
		return options, errors.New("the snapshotter must run as root, or as the root of its client's user namespace: " +
			"try `rootlesskit lazylayerd snapshotter`")
	}
	options = proxyplugin.Options{
		Hosts: stores.Hosts(cfg.Registries), Patience: own.patience, CacheSize: own.cacheSize,
		TrustDiffIDs: command.Bool("trust-diff-ids"),
	}
	if options.Root, err = filepath.Abs(command.String("root")); err != nil {
		return options, err
	}
	if err := buildkitd.LockState(options.Root, "snapshotter", started); err != nil {
		return options, err
	}
	if options.Table, err = startTable(options.Root, started); err != nil {
		return options, err
	}
	if err := overlayutils.Supported(options.Root); err != nil {
		return options, fmt.Errorf("overlayfs does not work in %s: %w", options.Root, err)
	}
	options.NotLazy = errTurnedOff
	if own.lazy {
		options.NotLazy = snapshot.Supported(options.Root)
	}
	if options.NotLazy != nil {
		options.Table.TurnedOff(options.NotLazy)
		logrus.Warnf("lazy layers are off: %v", options.NotLazy)
	}
	return options, nil
}

// startClient gives the command the umask that this process was started with.
func startClient(arguments []string, umask int) (*exec.Cmd, error) {
	client := exec.Command(arguments[0], arguments[1:]...)
	client.Stdin, client.Stdout, client.Stderr = os.Stdin, os.Stdout, os.Stderr
	client.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	defer syscall.Umask(syscall.Umask(umask))
	return client, client.Start()
}
