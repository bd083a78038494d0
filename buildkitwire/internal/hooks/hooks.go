// Package hooks is the one way from BuildKit into lazylayer's features. It wraps each of BuildKit's interfaces once,
// works out which builds and which step a call is for, and calls the features in order. It has no logic of its own.
//
// The files follow a build: solve.go has the request, frontend.go the Dockerfile, sources.go its images and contexts,
// caches.go its imports and exports, steps.go its steps, records.go their layers, and this file its hits and outputs.
package hooks

import (
	"context"

	"github.com/moby/buildkit/cache"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/exporter"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/worker"
	"github.com/moby/buildkit/worker/base"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/bases"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	cacheexporter "github.com/lazylayer/lazylayer/buildkitwire/internal/exporter"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/importer"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/outputs"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/idle"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/journal"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// Features are what lazylayerd adds to BuildKit.
type Features struct {
	Builds    *builds.Tracker
	Locations *locations.Table
	Blobs     *blobs.Reader
	Journal   *journal.Journal
	Idle      *idle.Runner
	// Lazy is nil if layers cannot be lazy.
	Lazy      *lazyworker.Worker
	Claims    *bases.Claims
	Importer  *importer.Importer
	Exporter  *cacheexporter.Exporter
	Mounts    *cachemounts.Manager
	Converter *compress.Converter
	Outputs   *outputs.Outputs
	Reporter  *report.Reporter
}

// Hooks has the wrappers that the daemon gives to BuildKit's controller.
type Hooks struct {
	Features
	stock *base.Worker
}

// Install replaces a worker's records, executor and sources with wrappers. No build may have started.
func Install(stock *base.Worker, features Features) (*Hooks, error) {
	h := &Hooks{features, stock}
	if err := h.wrapSources(); err != nil {
		return nil, err
	}
	stock.CacheMgr = records{stock.CacheMgr, h}
	stock.WorkerOpt.Executor = stepExecutor{stock.WorkerOpt.Executor, h}
	return h, nil
}

// Worker returns the worker that BuildKit must use.
func (h *Hooks) Worker() worker.Worker { return hookedWorker{h.stock, h} }

type hookedWorker struct {
	worker.Worker
	hooks *Hooks
}

var _ compat.Worker = hookedWorker{}

func (w hookedWorker) LoadRef(ctx context.Context, id string, hidden bool) (cache.ImmutableRef, error) {
	return w.hooks.Importer.LoadRef(ctx, w.Worker, id, hidden)
}

func (w hookedWorker) GetRemotes(ctx context.Context, ref cache.ImmutableRef, create bool, config cacheconfig.RefConfig,
	all bool, group session.Group,
) ([]*solver.Remote, error) {
	request := compat.BlobsRequest{Ref: ref, RefConfig: config, Create: create, All: all, Sessions: group}
	return w.hooks.Outputs.GetRemotes(ctx, request)
}

func (w hookedWorker) Exporter(name string, sessions *session.Manager) (exporter.Exporter, error) {
	stock, err := w.Worker.Exporter(name, sessions)
	if err != nil {
		return nil, err
	}
	return w.hooks.Outputs.Wrap(name, stock), nil
}

func (w hookedWorker) PruneCacheMounts(ctx context.Context, ids map[string]bool) error {
	w.hooks.Mounts.Retire(ids)
	return w.Worker.PruneCacheMounts(ctx, ids)
}
