package buildkitd

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/moby/buildkit/util/appcontext"
	"github.com/moby/buildkit/util/tracing"
	_ "github.com/moby/buildkit/util/tracing/childprocess"
	"github.com/moby/buildkit/util/tracing/detect"
	_ "github.com/moby/buildkit/util/tracing/detect/jaeger"
	"github.com/moby/buildkit/util/tracing/transform"
	"github.com/sirupsen/logrus"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/grpc"
)

// telemetry holds the providers of traces and metrics. Build records get their traces from it.
type telemetry struct {
	traces  *sdktrace.TracerProvider
	metrics *sdkmetric.MeterProvider
	// forwarded receives the spans that clients and steps send.
	forwarded tracing.MultiSpanExporter
}

func startTelemetry(ctx context.Context, cfg *config.Config, started *Closers) (*telemetry, error) {
	t := &telemetry{}
	if err := t.startTraces(ctx); err != nil {
		return nil, err
	}
	if err := t.startMetrics(ctx); err != nil {
		return nil, err
	}
	started.Add(func() error {
		ctx, cancel := context.WithTimeout(appcontext.Shutdown(), 5*time.Second)
		defer cancel()
		if err := errors.Join(t.traces.Shutdown(ctx), t.metrics.Shutdown(ctx)); err != nil {
			logrus.WithError(err).Warn("the last traces or metrics were not sent")
		}
		return nil
	})
	if err := t.collectFromSteps(cfg.OTEL.SocketPath, started); err != nil {
		return nil, err
	}
	return t, ServeDebug(cfg.GRPC.DebugAddress, started)
}

func (t *telemetry) startTraces(ctx context.Context) error {
	detect.Recorder = detect.NewTraceRecorder()
	t.traces = sdktrace.NewTracerProvider(sdktrace.WithResource(detect.Resource()), sdktrace.WithSyncer(detect.Recorder))
	t.forwarded = tracing.MultiSpanExporter{detect.Recorder}
	own, err := detect.NewSpanExporter(ctx)
	if err != nil || detect.IsNoneSpanExporter(own) {
		return err
	}
	t.traces.RegisterSpanProcessor(sdktrace.NewBatchSpanProcessor(own))
	// Create a second exporter, because the controller shuts down the exporter that it is given.
	others, err := detect.NewSpanExporter(ctx)
	t.forwarded = append(t.forwarded, others)
	return err
}

func (t *telemetry) startMetrics(ctx context.Context) error {
	// Give this histogram the aggregation and attributes that dashboards for stock buildkitd expect.
	durations := sdkmetric.NewView(sdkmetric.Instrument{Name: "buildkit.build.duration"}, sdkmetric.Stream{
		Aggregation:     sdkmetric.AggregationBase2ExponentialHistogram{MaxSize: 160, MaxScale: 20},
		AttributeFilter: attribute.NewAllowKeysFilter("status"),
	})
	options := []sdkmetric.Option{sdkmetric.WithResource(detect.Resource()), sdkmetric.WithView(durations)}
	if scraped, err := prometheus.New(); err != nil {
		logrus.WithError(err).Warn("BuildKit's own metrics are left out of /metrics")
	} else {
		options = append(options, sdkmetric.WithReader(scraped))
	}
	pushed, err := detect.NewMetricExporter(ctx)
	if err != nil {
		return err
	}
	if !detect.IsNoneMetricExporter(pushed) {
		options = append(options, sdkmetric.WithReader(sdkmetric.NewPeriodicReader(pushed)))
	}
	t.metrics = sdkmetric.NewMeterProvider(options...)
	return nil
}

// collectFromSteps receives traces from steps, on the socket that is mounted into every container.
func (t *telemetry) collectFromSteps(socket string, started *Closers) error {
	listener, err := listen("unix://"+socket, os.Getuid(), os.Getgid(), started)
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(fillTraceAttributes))
	collector.RegisterTraceServiceServer(server, spanReceiver{destination: t.forwarded})
	go func() { _ = server.Serve(listener) }()
	return os.Chmod(socket, 0o666) // a step may run as any user
}

type spanReceiver struct {
	collector.UnimplementedTraceServiceServer
	destination sdktrace.SpanExporter
}

func (r spanReceiver) Export(
	ctx context.Context, request *collector.ExportTraceServiceRequest,
) (*collector.ExportTraceServiceResponse, error) {
	return &collector.ExportTraceServiceResponse{}, r.destination.ExportSpans(ctx, transform.Spans(request.GetResourceSpans()))
}
