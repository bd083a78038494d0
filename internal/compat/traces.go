package compat

import (
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// FillEmptyTraceAttributes gives a value to each attribute that lacks one. BuildKit v0.35.1 panics on such attributes,
// and every step can send traces. Remove this once its test shows that BuildKit no longer panics.
func FillEmptyTraceAttributes(request *collector.ExportTraceServiceRequest) {
	_ = protorange.Range(request.ProtoReflect(), func(path protopath.Values) error { // only the callback can fail
		if message, ok := path.Index(-1).Value.Interface().(protoreflect.Message); ok {
			if attribute, ok := message.Interface().(*commonpb.KeyValue); ok && attribute.GetValue() == nil {
				attribute.Value = &commonpb.AnyValue{}
			}
		}
		return nil
	})
}
