package buildkitwire

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/worker"
	"google.golang.org/grpc"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/buildkitd"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/timeline"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/journal"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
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
	explainer  explain.Explainer
	summaries  timeline.Summaries

	lazy    *lazyworker.Worker // nil if layers cannot be lazy
	journal *journal.Journal
	worker  hookedWorker
}

func newExtension(ctx context.Context, d *buildkitd.Daemon, own settings) (e *extension, err error) {
	e = &extension{daemon: d, settings: own}
	if e.table, err = startTable(d.Config.Root, d.Started); err != nil {
		return nil, err
	}
	e.registries = locations.NewRegistries(d.Config.Registries, d.Sessions)
	e.explainer.Builds = &e.builds
	if err := e.startWorker(context.WithoutCancel(ctx)); err != nil {
		return nil, fmt.Errorf("starting the OCI worker: %w", err)
	}
	return e, nil
}

func (e *extension) Worker() worker.Worker { return e.worker }

func (e *extension) RegistryHosts() docker.RegistryHosts { return e.registries.Hosts() }

// DatabaseDir keeps a lazy worker's databases apart from stock's. If they were shared, each daemon would drop the
// other's cache keys, and its build records would name blobs that the other does not have.
func (e *extension) DatabaseDir() string {
	if e.lazy != nil {
		return e.lazy.Dir()
	}
	return e.daemon.Config.Root
}

func (e *extension) WrapResults(stock solver.CacheResultStorage) solver.CacheResultStorage {
	return caches.Results{CacheResultStorage: stock, Saved: func(ref cache.ImmutableRef, written string) {
		e.worker.outputs.Converter.StepEnded(ref, written)
		e.worker.mounts.StepEnded(ref, written)
		if e.lazy != nil {
			e.lazy.StepEnded(ref, written)
		}
	}}
}

func (e *extension) WrapFrontend(stock frontend.Frontend) frontend.Frontend {
	return e.explainer.WrapFrontend(stock)
}

func (e *extension) Register(server *grpc.Server) { account.RegisterStatus(server, e.table) }

func (e *extension) Intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if solve, ok := request.(*controlapi.SolveRequest); ok {
		return e.solve(ctx, info.Server.(controlapi.ControlServer), solve, handler)
	}
	// buildx runs its steps through the gateway's calls, and gets their errors there.
	start := time.Now()
	response, err := handler(ctx, request)
	return response, e.withLayerFailure(ctx, err, start, nil)
}

func (e *extension) InterceptStream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if info.FullMethod == controlapi.Control_Status_FullMethodName {
		return e.summaries.Serve(server, stream, handler)
	}
	if e.lazy != nil && info.FullMethod == controlapi.Control_Prune_FullMethodName {
		defer e.lazy.PruneBegins()()
	}
	return handler(server, stream)
}

func (e *extension) Stop() error {
	if e.lazy == nil {
		return e.journal.Close()
	}
	return errors.Join(e.lazy.Stop(), e.journal.Close())
}
