package history

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"go.opentelemetry.io/otel/codes"
)

// maxSpanSize is also the largest message that a builder takes.
const maxSpanSize = 16 << 20

// span has the fields that buildx keeps, in the same order and with the same names.
type span struct {
	Name, SpanContext, Parent, SpanKind, StartTime, EndTime json.RawMessage

	Attributes    []attribute
	Events, Links json.RawMessage
	Status        struct {
		Code        codes.Code // stored as a number, and written as a word
		Description string
	}
	DroppedAttributes, DroppedEvents, DroppedLinks, ChildSpanCount int

	Resource               json.RawMessage
	InstrumentationLibrary struct {
		Name, Version, SchemaURL string
		Attributes               json.RawMessage
	}
}

type attribute struct {
	Key   string
	Value struct {
		Type  string
		Value json.RawMessage
	}
}

// scrubTrace copies a stream of JSON spans, one at a time, and masks the secrets in their attributes.
func scrubTrace(out io.Writer, trace io.Reader) error {
	allowed := &io.LimitedReader{R: trace}
	decoder, encoder := json.NewDecoder(allowed), json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	for {
		allowed.N = maxSpanSize
		var s span
		switch err := decoder.Decode(&s); {
		case err != nil && allowed.N == 0:
			return fmt.Errorf("a span is larger than %d MiB", maxSpanSize>>20)
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return fmt.Errorf("it is no run of spans: %w", err)
		}
		for i := range s.Attributes {
			if err := s.Attributes[i].scrub(); err != nil {
				return fmt.Errorf("attribute %q: %w", s.Attributes[i].Key, err)
			}
		}
		if string(s.InstrumentationLibrary.Attributes) == "{}" { // a builder stores any set of attributes as {}
			s.InstrumentationLibrary.Attributes = nil
		}
		if err := encoder.Encode(&s); err != nil {
			return err
		}
	}
}

func (a *attribute) scrub() (err error) {
	var value any
	switch a.Value.Type {
	case "STRING":
		value = new(scrubbedText)
	case "STRINGSLICE": // buildx does not scrub these, but buildctl's command line is a string slice
		value = new([]scrubbedText)
	default:
		return nil
	}
	if err := json.Unmarshal(a.Value.Value, value); err != nil {
		return err
	}
	a.Value.Value, err = json.Marshal(value)
	return err
}

// scrubbedText is a string whose secrets are masked when it is encoded.
type scrubbedText string

func (t scrubbedText) MarshalText() ([]byte, error) { return []byte(scrub(string(t))), nil }
