package daemon

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"syscall"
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

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/outputs"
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

func (b *builder) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	start, check := time.Now(), func() error { return nil }
	if solve, ok := request.(*controlapi.SolveRequest); ok {
		if err := outputs.ApplyInlineCompression(solve); err != nil {
			return nil, err
		}
		if b.lazy != nil && !solve.GetInternal() { // an internal one is a client's own errand, such as a probe
			defer b.lazy.Grace().Building()()
		}
		if b.lazy != nil {
			_, done := b.lazy.Completer().Busy()
			defer done()
		}
		if b.lazy != nil && len(solve.GetExporters()) > 0 { // they read layers outside any step
			check = b.lazy.Guard()
		}
		ctx = caches.WithBuild(ctx)
		for _, cache := range solve.GetCache().GetImports() {
			if cache.GetType() == "registry" {
				b.caches.Anticipate(ctx, solve.GetSession(), cache.GetAttrs())
			}
		}
	}
	response, err := handler(ctx, request)
	if err == nil {
		err = check()
	}
	if err != nil && !strings.HasSuffix(info.FullMethod, ".TraceService/Export") {
		err = b.explain(err, start)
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

// explain adds the layer and the cause where BuildKit itself was the reader, as
// in COPY or an export, and so got nothing but an errno.
func (b *builder) explain(err error, since time.Time) error {
	text := err.Error()
	isNamed := func(errno syscall.Errno) bool { return strings.Contains(text, errno.Error()) }
	if b.lazy == nil || !slices.ContainsFunc([]syscall.Errno{syscall.EIO, syscall.ENOTCONN, syscall.ECONNABORTED}, isNamed) {
		return err
	}
	if cause := b.lazy.ReadFailureSince(since); cause != nil && !strings.Contains(text, cause.Error()) {
		return fmt.Errorf("%w: reading a lazy layer failed: %w", err, cause)
	}
	return err
}
