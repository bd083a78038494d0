package buildkitwire

import (
	"context"
	"time"

	controlapi "github.com/moby/buildkit/api/services/control"
	"google.golang.org/grpc"

	localcache "github.com/lazylayer/lazylayer/buildkitwire/internal/caches/local"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/outputs"
)

// solve runs one build.
func (e *extension) solve(ctx context.Context, server controlapi.ControlServer, request *controlapi.SolveRequest, handler grpc.UnaryHandler) (*controlapi.SolveResponse, error) {
	if err := outputs.ApplyInlineCompression(request); err != nil {
		return nil, err
	}
	keepsLayers, err := localcache.KeepsLayers(request.GetCache().GetImports())
	if err != nil {
		return nil, err
	}
	if !request.GetInternal() { // a client's probe must not end the first build's delay of syncs
		defer e.journal.BuildBegins()()
	}
	check := func() error { return nil }
	if e.lazy != nil {
		defer e.lazy.BuildBegins()()
		if len(request.GetExporters()) > 0 { // outputs read layers outside any step
			check = e.lazy.Guard()
		}
	}
	ctx, build, end := e.builds.Begin(ctx, request.GetSession(), e.locations, e.blobs)
	defer end()
	explained, endExplaining := e.explainer.Begin(build, request.GetCache())
	defer endExplaining()
	exportCtx := build.CountUploads(ctx) // exports are BuildKit's only large uploads with this context
	defer e.worker.outputs.Converter.Begin(exportCtx)()
	mounts, err := e.worker.mounts.Begin(ctx, build, request)
	if err != nil {
		return nil, err
	}
	defer mounts.End()
	var summary *buildSummary
	if !request.GetInternal() { // a client's internal build, such as a probe, gets no summary
		summary = e.beginSummary(ctx, server, request.GetRef(), build, explained, mounts)
	}
	for _, cache := range request.GetCache().GetImports() {
		e.worker.caches.Anticipate(ctx, build, cache.GetType(), cache.GetAttrs())
	}

	result, err := handler(exportCtx, request)
	if err == nil {
		err = check()
	}
	solved := time.Now()
	if e.lazy != nil && keepsLayers {
		e.lazy.CopyFromClient(ctx, build)
		mounts.CopyFromClient(ctx)
	}
	response, _ := result.(*controlapi.SolveResponse)
	if summary != nil {
		summary.publish(ctx, response, err == nil, time.Since(solved))
	}
	return response, e.withLayerFailure(ctx, err, build.Start, build)
}
