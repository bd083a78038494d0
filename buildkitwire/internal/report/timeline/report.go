package timeline

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/docker/go-units"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/account"
	"github.com/lazylayer/lazylayer/internal/util/printable"
)

const (
	// maxRows keeps the summary short. The steps beyond it, and those that took no time, share one row.
	maxRows = 10
	// minNamed is the time from which an entry that is neither a step nor an export gets its own row.
	minNamed = 500 * time.Millisecond
	// MinShown is the time below which a duration would be printed as zero.
	MinShown = 50 * time.Millisecond
)

// Report is what the summary is made from.
type Report struct {
	Entries []Entry
	// Steps has the entries that are RUN steps or file operations, by vertex.
	Steps     map[digest.Digest]account.Step
	Summary   account.Summary
	Epilogues []builds.Epilogue
}

// IsExport reports whether the entry is that of an output or of a cache export.
func (e Entry) IsExport() bool { return strings.HasPrefix(e.Name, "exporting ") }

// Lines returns the summary. Entries that ran at the same time each have their full duration.
func (r Report) Lines() (lines []string) {
	add := func(duration time.Duration, text string) {
		lines = append(lines, fmt.Sprintf("lazylayer: %6.1fs  %s", duration.Seconds(), text))
	}
	var cached, ran, loading, exports []Entry
	for _, e := range r.Entries {
		switch step, isStep := r.Steps[e.Vertex]; {
		case isStep && step.Result == account.Cached:
			cached = append(cached, e)
		case isStep:
			ran = append(ran, e)
		case e.IsExport():
			exports = append(exports, e)
		case Duration(e) < minNamed:
			loading = append(loading, e)
		}
	}
	slices.SortStableFunc(ran, func(a, b Entry) int { return cmp.Compare(Duration(b), Duration(a)) })
	named := min(len(ran), maxRows)
	for named > 1 && Duration(ran[named-1]) < MinShown {
		named--
	}
	fastest := ran[named:]
	if len(fastest) == 1 { // its own row takes no more room
		fastest = nil
	}
	add(Duration(loading...), "setting up: the Dockerfile, the context, images, caches and layers")
	if len(cached) > 0 {
		add(Duration(cached...), "cached: "+counted(len(cached), "step"))
	}
	pooled := slices.Concat(cached, loading, fastest, exports)
	for _, e := range r.Entries {
		if !slices.ContainsFunc(pooled, func(other Entry) bool { return other.Vertex == e.Vertex }) {
			add(Duration(e), r.textOf(e))
		}
	}
	if len(fastest) > 0 {
		add(Duration(fastest...), "ran: "+counted(len(fastest), "faster step"))
	}
	for _, e := range exports {
		add(Duration(e), r.textOf(e))
	}
	total := time.Duration(r.Summary.Seconds * float64(time.Second))
	rest := total - Duration(r.Entries...)
	for _, work := range r.Epilogues {
		lines, rest = slices.Concat(work.Lines, lines), rest-work.Took
		add(work.Took, work.Text)
	}
	if rest >= minNamed {
		add(rest, "between entries, as when BuildKit hashes files or saves results")
	}
	add(total, fmt.Sprintf("in all; fetched %s, sent %s", size(r.Summary.Total.Bytes), size(r.Summary.SentBytes)))
	return lines
}

func (r Report) textOf(e Entry) string {
	step, isStep := r.Steps[e.Vertex]
	if !isStep {
		return printable.Short(strings.TrimPrefix(e.Name, "lazylayer: "))
	}
	text := fmt.Sprintf("%s: %s", step.Result, printable.Short(cmp.Or(step.Name, e.Name)))
	if step.WaitedSeconds >= MinShown.Seconds() {
		return fmt.Sprintf("%s (waited %.1fs for bytes, fetched %s)", text, step.WaitedSeconds, size(step.Bytes))
	} else if step.Bytes > 0 {
		return fmt.Sprintf("%s (fetched %s)", text, size(step.Bytes))
	}
	return text
}

func counted(count int, noun string) string {
	if count == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", count, noun)
}

func size(bytes int64) string { return units.HumanSizeWithPrecision(float64(bytes), 3) }
