package hooks

import (
	"context"
	"time"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/client/buildid"
	gatewayapi "github.com/moby/buildkit/frontend/gateway/pb"
	"github.com/moby/buildkit/util/grpcerrors"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	localcache "github.com/lazylayer/lazylayer/buildkitwire/internal/backend/local"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/outputs"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/timeline"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// Intercept handles each unary call to the daemon.
func (h *Hooks) Intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if solve, ok := request.(*controlapi.SolveRequest); ok {
		return h.solve(ctx, info.Server.(controlapi.ControlServer), solve, handler)
	}
	if returned, ok := request.(*gatewayapi.ReturnRequest); ok && returned.GetError() != nil {
		// Such a client waits only five seconds for the build to end once this call has returned.
		for _, build := range h.Builds.All() {
			if build.Request.GetRef() == buildid.FromIncomingContext(ctx) {
				h.saveFailed(ctx, build, grpcerrors.FromGRPC(status.ErrorProto(returned.GetError())))
			}
		}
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
		explain.Begin, h.Converter.Begin, h.Mounts.Begin, h.Importer.Begin, h.Exporter.Begin)
	if err != nil {
		return nil, err
	}
	defer build.End()

	ctx = build.Context()
	summary := h.Reporter.Begin(server, build)
	h.Importer.Anticipate(build)
	response, err := h.runBuild(build, handler)
	err = h.withLayerFailure(ctx, err, build.Start, build)
	if err != nil {
		h.saveFailed(ctx, build, err)
	}
	if solved := time.Now(); h.Lazy != nil && keepsLayers {
		h.Lazy.CopyFromClient(ctx, build)
		cachemounts.Of(build).CopyFromClient(ctx)
		if took := time.Since(solved); took >= timeline.MinShown {
			build.AddEpilogue(builds.Epilogue{Text: "copying the layers of the type=local cache, for later builds", Took: took})
		}
	}
	summary.Publish(response, err == nil)
	return response, err
}

// saveFailed leaves out a build that was cancelled, and one that has failed because a cache could not be read.
func (h *Hooks) saveFailed(call context.Context, build *builds.Build, failure error) {
	if call.Err() != nil || grpcerrors.Code(failure) == codes.Canceled || layer.ErrorIn(failure) != nil {
		return
	}
	ctx, cancel := context.WithCancel(build.CountUploads(build.Context()))
	defer cancel()
	defer context.AfterFunc(call, cancel)()
	h.Exporter.SaveFailed(ctx, build)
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
