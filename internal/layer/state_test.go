package layer

import (
	"encoding/json"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
)

var described = Description{Blob: "sha256:aa", Index: index.Ref{TOCDigest: "sha256:bb", BlobSize: 1000}, DiffID: "sha256:cc"}

func TestTransitions(t *testing.T) {
	lazy, streamed := described.Lazy(), described.Streamed()
	var (
		accept   = func(t *Table) { t.Accepted(lazy, "") }
		stream   = func(t *Table) { t.Accepted(streamed, "no index") }
		mount    = func(t *Table) { t.Mounted(lazy) }
		decline  = func(t *Table) { t.Declined(lazy.Blob, 0, "odd") }
		extract  = func(t *Table) { t.ExtractedByBuildKit(lazy.Blob, lazy.Size()) }
		complete = func(t *Table) { t.FetchedToItsEnd(lazy) }
		replace  = func(t *Table) { t.ReplacedByDirectory(lazy) }
		turnOff  = func(t *Table) { t.TurnedOff(errors.New("no FUSE")) }
	)
	type events = []func(*Table)
	for name, c := range map[string]struct {
		events  events
		state   State
		reason  string
		entered map[State]int64
	}{
		"accepted and mounted":       {events{accept, mount}, Lazy, "it has an index", map[State]int64{Lazy: 1}},
		"streamed":                   {events{stream, mount}, Streamed, "no index", map[State]int64{Streamed: 1}},
		"after a restart":            {events{mount}, Lazy, "before this daemon started", map[State]int64{Lazy: 1}},
		"mounted again when local":   {events{accept, complete, mount}, Downloaded, "a long step", map[State]int64{Lazy: 1, Downloaded: 1}},
		"pruned, and accepted again": {events{accept, replace, accept}, Lazy, "it has an index", map[State]int64{Lazy: 2, Native: 1}},
		"declined":                   {events{decline, extract}, Extracted, "odd", map[State]int64{Extracted: 1}},
		"never offered":              {events{extract}, Extracted, "did not offer", map[State]int64{Extracted: 1}},
		"with laziness off":          {events{turnOff, extract}, Extracted, "lazy layers are off", map[State]int64{Extracted: 1}},
	} {
		table := NewTable()
		for _, event := range c.events {
			event(table)
		}
		report := table.Report(t.Context())
		require.Len(t, report.Layers, 1, name)
		require.Equal(t, c.state, report.Layers[0].State, name)
		require.Contains(t, report.Layers[0].Reason, c.reason, name)
		require.EqualValues(t, 1000, report.Layers[0].Size, name)
		require.Equal(t, c.entered, report.Entered, name)
	}
}

// Users parse these JSON field names, so the names must not change.
func TestAReportsJSON(t *testing.T) {
	table := NewTable()
	table.Accepted(described.Lazy(), "")
	table.Charge(described.Blob, Cost{Bytes: 7, Requests: 1})
	text, err := json.Marshal(table.Report(t.Context()))
	require.NoError(t, err)
	require.JSONEq(t, `{"lazy":true,"readFailures":0,"total":{"bytes":7,"requests":1,"waitedSeconds":0},"layers":[
		{"digest":"sha256:aa","size":1000,"way":"lazy","reason":"it has an index","bytes":7,"requests":1,"waitedSeconds":0}]}`, string(text))
}
