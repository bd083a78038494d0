// Package buildkitd is our port of BuildKit's cmd/buildkitd, which cannot be imported. It knows
// nothing about lazy layers: everything that lazylayerd adds plugs in through an [Extension].
//
// To upgrade to a new BuildKit release, compare these files with upstream's:
//
//	run.go                  main.go: main
//	flags.go, config*.go    main.go: applyMainFlags, setDefaultConfig; main_oci_worker.go: applyOCIFlags; util.go
//	listen.go               main.go: newGRPCListeners, getListener, serverCredentials
//	grpc.go                 main.go: main, unaryInterceptor
//	controller.go           main.go: newController, newVerifierProvider; util.go: loadProvenanceEnv
//	worker_options.go       main_oci_worker.go: ociWorkerInitializer; main.go: getGCPolicy, getCDIManager
//	worker_snapshotter.go   main_oci_worker.go: snapshotterFactory
//	telemetry.go            main.go: newTracerProvider, newMeterProvider, runTraceController
//	debug.go                debug.go
package buildkitd

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"syscall"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/moby/buildkit/util/appcontext"
	"github.com/moby/buildkit/util/cachedigest"
	"github.com/sirupsen/logrus"
	fscopy "github.com/tonistiigi/fsutil/copy"
	"github.com/urfave/cli/v3"
)

// ExitUsage is the exit status for an invalid flag.
const ExitUsage = 2

// Run serves until ctx ends. It calls extend once the state directory is locked.
func Run(ctx context.Context, command *cli.Command, cfg *config.Config, warnings Warnings,
	extend func(context.Context, *Daemon) (Extension, error),
) (err error) {
	if os.Geteuid() != 0 {
		return errors.New("buildkitd must run as root, or as the root of a user namespace: " +
			"try `rootlesskit lazylayerd buildkitd`")
	}
	if err := applyProcessSettings(cfg); err != nil {
		return err
	}
	warnings.Log()
	// Clear the umask, so that files in snapshots get exactly the modes that BuildKit asks for.
	syscall.Umask(0)
	fscopy.UmaskIsZero = true

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var started Closers
	defer func() { err = errors.Join(err, started.Close()) }()
	if err := LockState(cfg.Root, "buildkitd", &started); err != nil {
		return err
	}
	if command.Bool(saveCacheDebugFlag) {
		db, err := cachedigest.NewDB(filepath.Join(cfg.Root, "cache-debug.db"))
		if err != nil {
			return err
		}
		cachedigest.SetDefaultDB(db)
		started.Add(db.Close)
	}
	// Listen early, so that clients can connect and wait in the backlog while the rest of the daemon starts.
	listeners, err := listenAll(cfg.GRPC, &started)
	if err != nil {
		return err
	}
	telemetry, err := startTelemetry(ctx, cfg, &started)
	if err != nil {
		return err
	}
	d, err := newDaemon(cfg, telemetry, &started)
	if err != nil {
		return err
	}
	extension, err := extend(ctx, d)
	if err != nil {
		return err
	}
	controller, err := d.newController(ctx, extension, telemetry)
	if err != nil {
		return err
	}
	started.Add(controller.Close)
	started.Add(extension.Stop)
	server := newGRPCServer(controller, extension, telemetry)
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
	// A second signal stops the server without waiting for builds.
	defer context.AfterFunc(appcontext.Shutdown(), server.Stop)()
	server.GracefulStop()
	return err
}
