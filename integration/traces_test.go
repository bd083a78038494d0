package integration

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	resourcepb "go.opentelemetry.io/proto/otlp/resource/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestATraceAttributeWithoutAValueDoesNotEndTheDaemon(t *testing.T) {
	s := newScene(t)
	dir, exported := tempDir(t), make(chan struct{}, 100)
	// BuildKit reads the attributes only when it forwards spans, so give it a receiver.
	receiver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); bytes.Contains(body, []byte("without-a-value")) {
			exported <- struct{}{}
		}
	}))
	defer receiver.Close()
	daemon := start(t, harness.DaemonOptions{Dir: dir, Env: []string{
		"OTEL_TRACES_EXPORTER=otlp", "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=" + receiver.URL,
	}})

	empty := []*commonpb.KeyValue{{Key: "without-a-value"}}
	request := &collector.ExportTraceServiceRequest{ResourceSpans: []*tracepb.ResourceSpans{{
		Resource: &resourcepb.Resource{Attributes: empty},
		ScopeSpans: []*tracepb.ScopeSpans{{Spans: []*tracepb.Span{{
			Name: "step", TraceId: bytes.Repeat([]byte{1}, 16), SpanId: bytes.Repeat([]byte{1}, 8), Attributes: empty,
			Events: []*tracepb.Span_Event{{Attributes: empty}}, Links: []*tracepb.Span_Link{{Attributes: empty}},
		}}}},
	}}}
	for who, address := range map[string]string{"a step": "unix://" + filepath.Join(dir, "otel"), "a client": daemon.Address} {
		connection := must(grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials())))(t)
		_, err := collector.NewTraceServiceClient(connection).Export(t.Context(), request)
		require.NoError(t, errors.Join(err, connection.Close()), who)
		select {
		case <-exported:
		case <-time.After(time.Minute):
			t.Fatalf("the span of %s was not passed on", who)
		}
	}
	require.True(t, must(daemon.Build("FROM "+s.ref("base")+"\nRUN echo alive"))(t).Printed("alive"))
	require.NoError(t, daemon.Stop())
}
