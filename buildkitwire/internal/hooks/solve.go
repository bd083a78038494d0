package hooks

import (
	"context"
	"time"

	controlapi "github.com/moby/buildkit/api/services/control"
	"google.golang.org/grpc"

	localcache "github.com/lazylayer/lazylayer/buildkitwire/internal/backend/local"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/outputs"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
)

// Intercept handles each unary call to the daemon.
func (h *Hooks) Intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if solve, ok := request.(*controlapi.SolveRequest); ok {
		return h.solve(ctx, info.Server.(controlapi.ControlServer), solve, handler)
	}
	// buildx runs its steps through the gateway's calls, and gets their errors there.
	start := time.Now()
	response, err := handler(ctx, request)
	return response, h.withLayerFailure(ctx, err, start, nil)
}

// InterceptStream handles each streaming call to the daemon.
func (h *Hooks) InterceptStream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo,
	handler grpc.StreamHandler,
) error {
	switch info.FullMethod {
	case controlapi.Control_Status_FullMethodName:
		return h.Reporter.Summaries.Serve(server, stream, handler)
	case controlapi.Control_Prune_FullMethodName:
		stopped, resume := h.Idle.Pause()
		defer resume()
		<-stopped // the prune would skip the layers that idle work holds
	}
	return handler(server, stream)
}

// solve runs one build.
func (h *Hooks) solve(ctx context.Context, server controlapi.ControlServer, request *controlapi.SolveRequest,
	handler grpc.UnaryHandler,
) (*controlapi.SolveResponse, error) {
	if err := outputs.ApplyInlineCompression(request); err != nil {
		return nil, err
	}
	keepsLayers, err := localcache.KeepsLayers(request.GetCache().GetImports())
	if err != nil {
		return nil, err
	}
	if !request.GetInternal() { // a client's probe must not end the first build's delay of syncs
		defer h.Journal.BuildBegins()()
	}
	_, resume := h.Idle.Pause()
	defer resume()
	build, err := h.Builds.Begin(ctx, request, h.Locations, h.Blobs,
		explain.Begin, h.Converter.Begin, h.Mounts.Begin, h.Importer.Begin)
	if err != nil {
		return nil, err
	}
	defer build.End()

	ctx = build.Context()
	summary := h.Reporter.Begin(server, build)
	h.Importer.Anticipate(build)
	response, err := h.runBuild(build, handler)
	solved := time.Now()
	if h.Lazy != nil && keepsLayers {
		h.Lazy.CopyFromClient(ctx, build)
		cachemounts.Of(build).CopyFromClient(ctx)
	}
	summary.Publish(response, err == nil, time.Since(solved))
	return response, h.withLayerFailure(ctx, err, build.Start, build)
}

// runBuild has BuildKit run the build's steps and exports.
func (h *Hooks) runBuild(build *builds.Build, handler grpc.UnaryHandler) (*controlapi.SolveResponse, error) {
	check := func() error { return nil }
	if h.Lazy != nil && len(build.Request.GetExporters()) > 0 { // outputs read layers outside any step
		check = h.Lazy.Guard()
	}
	// Exports are BuildKit's only large uploads with this context.
	result, err := handler(build.CountUploads(build.Context()), build.Request)
	if err == nil {
		err = check()
	}
	response, _ := result.(*controlapi.SolveResponse)
	return response, err
}
