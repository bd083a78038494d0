package buildkitd

import (
	"context"
	"strings"

	"github.com/containerd/containerd/v2/defaults"
	"github.com/moby/buildkit/control"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/grpcerrors"
	_ "github.com/moby/buildkit/util/grpcutil/encoding/proto"
	"github.com/moby/buildkit/util/tracing"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel/propagation"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"

	"github.com/lazylayer/lazylayer/internal/compat"
)

func newGRPCServer(controller *control.Controller, extension Extension, t *telemetry) *grpc.Server {
	propagator := propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})
	server := grpc.NewServer(
		grpc.MaxRecvMsgSize(defaults.DefaultMaxRecvMsgSize),
		grpc.MaxSendMsgSize(defaults.DefaultMaxSendMsgSize),
		grpc.ChainUnaryInterceptor(grpcerrors.UnaryServerInterceptor, logErrors, fillTraceAttributes, extension.Intercept),
		grpc.ChainStreamInterceptor(grpcerrors.StreamServerInterceptor, extension.InterceptStream),
		grpc.StatsHandler(tracing.ServerStatsHandler(
			otelgrpc.WithTracerProvider(t.traces),
			otelgrpc.WithMeterProvider(t.metrics),
			otelgrpc.WithPropagators(propagator),
		)),
	)
	controller.Register(server)
	extension.Register(server)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	reflection.Register(server)
	return server
}

func logErrors(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	response, err := handler(ctx, request)
	if err != nil && !strings.HasSuffix(info.FullMethod, ".TraceService/Export") {
		bklog.G(ctx).Errorf("%s returned error: %v", info.FullMethod, err)
	}
	return response, err
}

// fillTraceAttributes is an interceptor that fills in trace attributes that have no value.
// Both trace services use it: the one for clients and the one for steps.
func fillTraceAttributes(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if traces, ok := request.(*collector.ExportTraceServiceRequest); ok {
		compat.FillEmptyTraceAttributes(traces)
	}
	return handler(ctx, request)
}
