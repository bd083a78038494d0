package daemon

import (
	"context"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/defaults"
	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/grpcerrors"
	_ "github.com/moby/buildkit/util/grpcutil/encoding/proto" // BuildKit's faster codec
	"github.com/moby/buildkit/util/tracing"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel/propagation"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"
)

func newGRPCServer(b *builder, t *telemetry) *grpc.Server {
	server := grpc.NewServer(
		grpc.MaxRecvMsgSize(defaults.DefaultMaxRecvMsgSize),
		grpc.MaxSendMsgSize(defaults.DefaultMaxSendMsgSize),
		grpc.ChainUnaryInterceptor(grpcerrors.UnaryServerInterceptor, b.intercept),
		grpc.ChainStreamInterceptor(grpcerrors.StreamServerInterceptor, b.interceptStream),
		grpc.StatsHandler(tracing.ServerStatsHandler(
			otelgrpc.WithTracerProvider(t.traces),
			otelgrpc.WithMeterProvider(t.metrics),
			otelgrpc.WithPropagators(propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})),
		)),
	)
	b.controller.Register(server)
	b.ledger.Register(server)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	reflection.Register(server)
	return server
}

func (b *builder) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (response any, err error) {
	if solve, ok := request.(*controlapi.SolveRequest); ok {
		response, err = b.solve(ctx, solve, handler)
	} else {
		start := time.Now()
		response, err = handler(ctx, request)
		err = b.explain(ctx, err, start)
	}
	if err != nil && !strings.HasSuffix(info.FullMethod, ".TraceService/Export") {
		bklog.G(ctx).Errorf("%s returned error: %v", info.FullMethod, err)
	}
	return response, err
}

// interceptStream keeps a prune from passing over a layer that is being completed.
func (b *builder) interceptStream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if b.lazy != nil && info.FullMethod == controlapi.Control_Prune_FullMethodName {
		stopped, done := b.lazy.Completer().Busy()
		defer done()
		<-stopped
	}
	return handler(server, stream)
}
