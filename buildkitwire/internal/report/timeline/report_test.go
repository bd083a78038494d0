package timeline

import (
	"fmt"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/account"
	"github.com/lazylayer/lazylayer/internal/layer"
)

func TestASummaryStaysShortAndAccountsForAllTheTime(t *testing.T) {
	r := Report{Steps: map[digest.Digest]account.Step{}, Summary: account.Summary{Seconds: 100, SentBytes: 2000, Total: layer.Cost{Bytes: 5e6}}}
	r.Epilogues = []builds.Epilogue{{Text: "copying the layers of the type=local cache, for later builds", Took: 3 * time.Second}}
	add := func(name string, start, end float64, step *account.Step) {
		at := func(seconds float64) time.Time { return time.Unix(1e9, int64(seconds*1e9)) }
		r.Entries = append(r.Entries, Entry{Vertex: digest.FromString(name), Name: name, periods: []period{{at(start), at(end)}}})
		if step != nil {
			r.Steps[digest.FromString(name)] = *step
		}
	}
	add("load context", 0, 0.3, nil)
	add("load metadata", 0.1, 0.4, nil)
	add("hit", 1, 1.2, &account.Step{Result: account.Cached})
	add("another hit", 1, 1, &account.Step{Result: account.Cached})
	add("lazylayer: hashing", 2, 4, nil)
	add("with the value", 4, 34, &account.Step{Name: "with $ARG \x1b[2J", Result: account.Ran, Cost: layer.Cost{Bytes: 4e6, WaitedSeconds: 2.5}})
	for i := range 12 {
		add(fmt.Sprint("step ", i), 40, 60-float64(i), &account.Step{Result: account.Ran})
	}
	add("exporting cache", 90, 95, nil)

	lines := r.Lines()
	require.Equal(t, []string{
		"lazylayer:    0.4s  setting up: the Dockerfile, the context, images, caches and layers",
		"lazylayer:    0.2s  cached: 2 steps",
		"lazylayer:    2.0s  hashing",
		`lazylayer:   30.0s  ran: with $ARG \x1b[2J (waited 2.5s for bytes, fetched 4MB)`,
		"lazylayer:   20.0s  ran: step 0",
	}, lines[:5])
	require.Equal(t, []string{
		"lazylayer:   12.0s  ran: step 8",
		"lazylayer:   11.0s  ran: 3 faster steps",
		"lazylayer:    5.0s  exporting cache",
		"lazylayer:    3.0s  copying the layers of the type=local cache, for later builds",
		"lazylayer:   39.4s  between entries, as when BuildKit hashes files or saves results",
		"lazylayer:  100.0s  in all; fetched 5MB, sent 2kB",
	}, lines[12:])
}
