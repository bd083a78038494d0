package buildkitwire

import (
	"context"
	"fmt"
	"os"
	"runtime"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"google.golang.org/grpc"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/registry"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/bases"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/buildkitd"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/exporter"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/hooks"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/importer"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/outputs"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/idle"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/account"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/util/cpus"
)

// setup has the parts of the daemon that exist before its worker does.
type setup struct {
	daemon     *buildkitd.Daemon
	settings   settings
	table      *layer.Table
	registries *locations.Registries
	waits      blobs.Waits
	builds     builds.Tracker
}

// extension is everything that lazylayerd adds to buildkitd. It implements buildkitd.Extension.
type extension struct {
	*setup
	*hooks.Hooks
}

func (own settings) newExtension(ctx context.Context, d *buildkitd.Daemon) (buildkitd.Extension, error) {
	ctx = context.WithoutCancel(ctx)
	table, err := startTable(d.Config.Root, d.Started)
	if err != nil {
		return nil, err
	}
	s := &setup{daemon: d, settings: own, table: table, registries: locations.NewRegistries(d.Config.Registries, d.Sessions)}
	w, err := s.startWorker(ctx)
	if err != nil {
		return nil, fmt.Errorf("starting the OCI worker: %w", err)
	}
	installed, err := hooks.Install(w.Worker, s.featuresOf(ctx, w))
	return extension{s, installed}, err
}

func (s *setup) featuresOf(ctx context.Context, w ociWorker) hooks.Features {
	store, downloader := w.ContentStore(), blobs.NewDownloader(w.blobs)
	mounts := cachemounts.New(ctx, cachemounts.Options{
		Defaults: s.settings.cacheMounts, Locations: w.locations, Blobs: w.blobs, Waits: &s.waits, Table: s.table,
		Builds: &s.builds, Records: w.CacheMgr, Snapshots: w.Snapshotter, ScratchDir: s.daemon.Config.Root,
		Lazy: w.lazy, NotLazy: w.notLazy, Journal: w.journal,
		Layers: compat.SnapshotTree{Records: w.MetadataStore, Snapshots: w.Snapshotter},
	})
	var layers lazyLayers
	var idleTasks []idle.Task
	if w.lazy != nil {
		layers, idleTasks = w.lazy, []idle.Task{w.lazy.ExtractAll, mounts.CompleteAll}
	}
	converter := &compress.Converter{
		Store: store, Leases: w.LeaseManager(), Records: w.CacheMgr, Locations: w.locations, Blobs: w.blobs,
		Downloader: downloader, WorkerDir: w.Root, IsOverlay: w.isOverlay, Layers: layers,
		Allowance: cpus.Open(os.DirFS("/"), runtime.NumCPU(), compat.StepsCgroup(s.daemon.Config.Workers.OCI.DefaultCgroupParent)),
	}
	backends := s.backends(store, w.blobs)
	claims := &bases.Claims{Store: store, Records: w.MetadataStore, Downloader: downloader, Builds: &s.builds}
	exports := &exporter.Exporter{
		Backends: backends, Images: &registry.Backend{Registries: s.registries, Blobs: w.blobs},
		Locations: w.locations, Blobs: w.blobs, Downloader: downloader, Store: store, Mounts: mounts,
		Converter: converter, Upgrade: s.settings.upgrade, ScratchDir: s.daemon.Config.Root, Layers: layers,
	}
	return hooks.Features{
		Builds: &s.builds, Locations: w.locations, Blobs: w.blobs, Journal: w.journal, Lazy: w.lazy,
		Idle: idle.Start(s.settings.delay, idleTasks...), Mounts: mounts, Converter: converter, Claims: claims,
		Importer: &importer.Importer{
			Backends: backends, Locations: w.locations, Blobs: w.blobs, Downloader: downloader, Builds: &s.builds, Store: store,
			Mounts: mounts, Claims: claims, Layers: layers, NotLazy: w.notLazy,
		},
		Exporter: exports,
		Outputs: &outputs.Outputs{
			Store: store, Leases: w.LeaseManager(), Locations: w.locations, Blobs: w.blobs, Downloader: downloader,
			Waits: &s.waits, Converter: converter, Claims: claims, PushEarly: exports.PushEarly, Layers: layers,
		},
		Reporter: &report.Reporter{Table: s.table, File: s.settings.summaryFile},
	}
}

// lazyLayers is what the other features need of a lazy worker. It stays nil without one.
type lazyLayers interface {
	importer.Layers
	exporter.Layers
	compress.Layers
	outputs.Layers
}

func (e extension) RegistryHosts() docker.RegistryHosts { return e.registries.Hosts() }

// DatabaseDir keeps a lazy worker's databases apart from stock's. If they were shared, each daemon would drop the
// other's cache keys, and its build records would name blobs that the other does not have.
func (e extension) DatabaseDir() string {
	if e.Lazy != nil {
		return lazyworker.DirIn(e.daemon.Config.Root)
	}
	return e.daemon.Config.Root
}

func (e extension) Register(server *grpc.Server) { account.RegisterStatus(server, e.table) }

func (e extension) Stop() error {
	e.Idle.Stop()
	if e.Lazy != nil {
		e.Lazy.Stop()
	}
	return e.Journal.Close()
}
