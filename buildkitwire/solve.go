package buildkitwire

import (
	"context"
	"encoding/base64"
	"time"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/util/bklog"
	"google.golang.org/grpc"

	localcache "github.com/lazylayer/lazylayer/buildkitwire/internal/caches/local"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/outputs"
	"github.com/lazylayer/lazylayer/internal/account"
)

// summaryKey is where a client's --metadata-file has the summary.
const summaryKey = "lazylayer.summary"

// solve runs one build.
func (e *extension) solve(ctx context.Context, request *controlapi.SolveRequest, handler grpc.UnaryHandler) (*controlapi.SolveResponse, error) {
	if err := outputs.ApplyInlineCompression(request); err != nil {
		return nil, err
	}
	keepsLayers, err := localcache.KeepsLayers(request.GetCache().GetImports())
	if err != nil {
		return nil, err
	}
	check := func() error { return nil }
	if e.lazy != nil {
		defer e.lazy.BuildBegins(request.GetInternal())()
		if len(request.GetExporters()) > 0 { // they read layers outside any step
			check = e.lazy.Guard()
		}
	}
	ctx, build, end := e.builds.Begin(ctx, request.GetSession())
	defer end()
	defer e.worker.outputs.Converter.Begin(ctx)()
	mounts, err := e.worker.mounts.Begin(ctx, build, request.GetCache())
	if err != nil {
		return nil, err
	}
	defer mounts.End()
	sumUp := account.BeginSummary(e.table)
	for _, cache := range request.GetCache().GetImports() {
		e.worker.caches.Anticipate(ctx, build, cache.GetType(), cache.GetAttrs())
	}

	result, err := handler(ctx, request)
	if err == nil {
		err = check()
	}
	if e.lazy != nil && keepsLayers {
		e.lazy.CopyFromClient(ctx, build)
		mounts.CopyFromClient(ctx)
	}
	response, _ := result.(*controlapi.SolveResponse)
	if !request.GetInternal() { // a client's own, such as a probe, gets no summary
		ended := account.Build{Ref: request.GetRef(), Started: build.Start, Succeeded: err == nil, Misses: build.Misses()}
		ended.CacheMounts, ended.Warnings = mounts.Summary()
		ended.Warnings = append(ended.Warnings, build.Warnings()...)
		for _, used := range build.Layers() {
			ended.Layers = append(ended.Layers, used.Descriptor)
		}
		patience, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
		defer cancel()
		e.publish(ctx, sumUp(patience, ended), response)
	}
	return response, e.explain(ctx, err, build.Start, build)
}

// publish is done before the build returns, since a daemonless builder is stopped right after.
func (e *extension) publish(ctx context.Context, s account.Summary, response *controlapi.SolveResponse) {
	bklog.G(ctx).WithField("ref", s.Ref).Info(s)
	if response != nil {
		if response.ExporterResponse == nil {
			response.ExporterResponse = map[string]string{}
		}
		response.ExporterResponse[summaryKey] = base64.StdEncoding.EncodeToString(s.JSON())
	}
	if e.settings.summaryFile != "" {
		if err := account.AppendToFile(e.settings.summaryFile, append(s.JSON(), '\n')); err != nil {
			bklog.G(ctx).Warnf("--%s: %v", summaryFileName, err)
		}
	}
}
