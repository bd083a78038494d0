package buildkitwire

import (
	"context"
	"errors"
	"fmt"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"google.golang.org/grpc"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/buildkitd"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/hooks"
	"github.com/lazylayer/lazylayer/internal/account"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// extension holds everything that lazylayerd adds to buildkitd. It implements buildkitd.Extension.
type extension struct {
	daemon   *buildkitd.Daemon
	settings settings

	table      *layer.Table
	registries *locations.Registries
	locations  *locations.Table
	blobs      *blobs.Reader
	waits      blobs.Waits
	builds     builds.Tracker

	*hooks.Hooks
}

func newExtension(ctx context.Context, d *buildkitd.Daemon, own settings) (e *extension, err error) {
	e = &extension{daemon: d, settings: own}
	if e.table, err = startTable(d.Config.Root, d.Started); err != nil {
		return nil, err
	}
	e.registries = locations.NewRegistries(d.Config.Registries, d.Sessions)
	if err := e.startWorker(context.WithoutCancel(ctx)); err != nil {
		return nil, fmt.Errorf("starting the OCI worker: %w", err)
	}
	return e, nil
}

func (e *extension) RegistryHosts() docker.RegistryHosts { return e.registries.Hosts() }

// DatabaseDir keeps a lazy worker's databases apart from stock's. If they were shared, each daemon would drop the
// other's cache keys, and its build records would name blobs that the other does not have.
func (e *extension) DatabaseDir() string {
	if e.Lazy != nil {
		return e.Lazy.Dir()
	}
	return e.daemon.Config.Root
}

func (e *extension) Register(server *grpc.Server) { account.RegisterStatus(server, e.table) }

func (e *extension) Stop() error {
	e.Idle.Stop()
	if e.Lazy == nil {
		return e.Journal.Close()
	}
	return errors.Join(e.Lazy.Stop(), e.Journal.Close())
}
