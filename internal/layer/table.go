package layer

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/opencontainers/go-digest"
)

// maxLayers limits how many layers the table lists. The totals still include the layers that were dropped.
const maxLayers = 4096

// Cost counts what came from a registry, a bucket or a client.
type Cost struct {
	Bytes    int64 `json:"bytes"`
	Requests int64 `json:"requests"`
	// WaitedSeconds is the total time spent waiting for the layer to be ready and for reads of it.
	WaitedSeconds float64 `json:"waitedSeconds"`
}

// Plus adds two costs.
func (c Cost) Plus(more Cost) Cost {
	return Cost{c.Bytes + more.Bytes, c.Requests + more.Requests, c.WaitedSeconds + more.WaitedSeconds}
}

// Since returns the difference between c and an earlier cost.
func (c Cost) Since(earlier Cost) Cost {
	return Cost{max(c.Bytes-earlier.Bytes, 0), max(c.Requests-earlier.Requests, 0), max(c.WaitedSeconds-earlier.WaitedSeconds, 0)}
}

// Status is one blob's state and cost. Users parse its JSON, as they do a Report's.
type Status struct {
	Digest digest.Digest `json:"digest"`
	Size   int64         `json:"size"`
	State  State         `json:"way"`
	Reason string        `json:"reason"`
	// DownloadedWhole says why the blob was downloaded whole instead of in ranges.
	DownloadedWhole string `json:"downloadedWhole,omitempty"`
	Cost
}

// Report holds the layers' states and costs since the process started.
type Report struct {
	Lazy bool `json:"lazy"`
	// Reason says why no layer can be lazy, if Lazy is false.
	Reason       string   `json:"reason,omitempty"`
	Layers       []Status `json:"layers"`
	Total        Cost     `json:"total"`
	ReadFailures int64    `json:"readFailures"`
	// Entered counts how often a layer came into each state.
	Entered map[State]int64 `json:"-"`
}

// Table holds the status of every layer that this process has seen. It is safe for concurrent use.
type Table struct {
	mu     sync.Mutex
	report Report // Layers is left empty
	layers *simplelru.LRU[digest.Digest, *Status]
	// collect adds the counts from another process to the table.
	collect func(context.Context)
}

// NewTable returns an empty table.
func NewTable() *Table {
	layers, _ := simplelru.NewLRU[digest.Digest, *Status](maxLayers, nil) // the size is positive
	return &Table{report: Report{Lazy: true, Entered: map[State]int64{}}, layers: layers, collect: func(context.Context) {}}
}

// BeforeReports sets a function that Report calls first, to bring the table up to date.
func (t *Table) BeforeReports(collect func(context.Context)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.collect = collect
}

// TurnedOff records why no layer can be lazy.
func (t *Table) TurnedOff(reason error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.report.Lazy, t.report.Reason = false, reason.Error()
}

// statusOf returns a blob's status, creating it if needed. It keeps the layers in the order in which they were
// first seen. The caller holds t.mu.
func (t *Table) statusOf(blob digest.Digest) *Status {
	status, ok := t.layers.Peek(blob)
	if !ok {
		status = &Status{Digest: blob, State: Unused, Reason: "no step has needed its files"}
		t.layers.Add(blob, status)
	}
	return status
}

// DownloadedWhole records why a blob was downloaded whole instead of in ranges.
func (t *Table) DownloadedWhole(blob digest.Digest, why error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.statusOf(blob).DownloadedWhole = why.Error()
}

// Charge adds to a layer's cost.
func (t *Table) Charge(blob digest.Digest, cost Cost) {
	t.mu.Lock()
	defer t.mu.Unlock()
	status := t.statusOf(blob)
	status.Cost, t.report.Total = status.Plus(cost), t.report.Total.Plus(cost)
}

// Costs returns each layer's cost, without collecting the counts from another process.
func (t *Table) Costs() map[digest.Digest]Cost {
	t.mu.Lock()
	defer t.mu.Unlock()
	costs := make(map[digest.Digest]Cost, t.layers.Len())
	for _, status := range t.layers.Values() {
		costs[status.Digest] = status.Cost
	}
	return costs
}

// Waited adds to the time that builds have waited for a layer.
func (t *Table) Waited(blob digest.Digest, wait time.Duration) {
	t.Charge(blob, Cost{WaitedSeconds: wait.Seconds()})
}

// ReadFailed counts a read that ended in an error.
func (t *Table) ReadFailed() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.report.ReadFailures++
}

// Report returns a report that lists the layers in the order in which they were first seen.
func (t *Table) Report(ctx context.Context) Report {
	t.mu.Lock()
	collect := t.collect
	t.mu.Unlock()
	collect(ctx)

	t.mu.Lock()
	defer t.mu.Unlock()
	report := t.report
	report.Entered = maps.Clone(report.Entered)
	report.Layers = make([]Status, 0, t.layers.Len())
	for _, status := range t.layers.Values() {
		report.Layers = append(report.Layers, *status)
	}
	return report
}
