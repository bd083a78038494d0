package history

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
)

// maxSpanSize is also the largest message that a builder takes.
const maxSpanSize = 16 << 20

// What buildx takes for a secret: some options of cache backends, and GitHub's tokens.
var (
	secretOption = regexp.MustCompile(`(?i)(token|access_key_id|secret_access_key)=[^ ,]+`)
	githubToken  = regexp.MustCompile(`gh[su]_[[:alnum:]]{36}|github_pat_\w{82}`)
)

func scrub(text string) string {
	const mask = "xxxxx"
	return githubToken.ReplaceAllLiteralString(secretOption.ReplaceAllString(text, "$1="+mask), mask)
}

// scrubRecord leaves only the names of imported caches.
func scrubRecord(record *record) {
	const key = "cache-imports"
	text, present := record.GetFrontendAttrs()[key]
	if !present {
		return
	}
	record.FrontendAttrs[key] = ""
	var imports []struct {
		Type  string
		Attrs map[string]string
	}
	if json.Unmarshal([]byte(text), &imports) != nil {
		return
	}
	for i := range imports {
		if imports[i].Attrs == nil {
			imports[i].Attrs = map[string]string{}
		}
		maps.DeleteFunc(imports[i].Attrs, func(name, _ string) bool { return name != "ref" && name != "scope" })
	}
	cut, _ := json.Marshal(imports) // strings always encode
	record.FrontendAttrs[key] = string(cut)
}

// span has the fields that buildx keeps, in its order.
type span struct {
	Name, SpanContext, Parent, SpanKind, StartTime, EndTime        json.RawMessage
	Attributes                                                     []attribute
	Events, Links, Status                                          json.RawMessage
	DroppedAttributes, DroppedEvents, DroppedLinks, ChildSpanCount json.RawMessage
	Resource, InstrumentationLibrary                               json.RawMessage
}

type attribute struct {
	Key   string
	Value struct {
		Type  string
		Value json.RawMessage
	}
}

// scrubTrace copies a run of spans, one at a time.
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
		if err := encoder.Encode(s); err != nil {
			return err
		}
	}
}

func (a *attribute) scrub() (err error) {
	switch value := &a.Value.Value; a.Value.Type {
	case "STRING":
		var text string
		if err = json.Unmarshal(*value, &text); err == nil {
			*value, err = json.Marshal(scrub(text))
		}
	case "STRINGSLICE": // buildx overlooks these, and buildctl's command line is one
		var texts []string
		if err = json.Unmarshal(*value, &texts); err == nil {
			for i := range texts {
				texts[i] = scrub(texts[i])
			}
			*value, err = json.Marshal(texts)
		}
	}
	return err
}
