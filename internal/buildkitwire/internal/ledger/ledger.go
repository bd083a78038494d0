// Package ledger keeps account of how each layer is served and what that has cost,
// for `lazylayerd status` and for Prometheus.
//
// The JSON of its types is what users parse, and the names of its metrics what they query.
package ledger

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/opencontainers/go-digest"
)

// maxLayers is how many are listed. The totals forget none.
const maxLayers = 4096

// Way is how a layer is served.
type Way string

// The ways. A layer is Unused if it was asked about, but no step has needed its files.
const (
	Unused    Way = "unused"
	Lazy      Way = "lazy"
	Streamed  Way = "streamed"
	Local     Way = "local"
	Native    Way = "native"
	Extracted Way = "extracted"
)

// Cost counts what came from a registry, a bucket or a client.
type Cost struct {
	Bytes    int64 `json:"bytes"`
	Requests int64 `json:"requests"`
	// WaitedSeconds adds up the waits for the layer to be ready, and those of reads.
	WaitedSeconds float64 `json:"waitedSeconds"`
}

// Plus adds two costs.
func (c Cost) Plus(more Cost) Cost {
	return Cost{c.Bytes + more.Bytes, c.Requests + more.Requests, c.WaitedSeconds + more.WaitedSeconds}
}

// Since returns what has been added to an earlier cost.
func (c Cost) Since(earlier Cost) Cost {
	return Cost{max(c.Bytes-earlier.Bytes, 0), max(c.Requests-earlier.Requests, 0), max(c.WaitedSeconds-earlier.WaitedSeconds, 0)}
}

// Layer is one blob's account.
type Layer struct {
	Digest digest.Digest `json:"digest"`
	Size   int64         `json:"size"`
	Way    Way           `json:"way"`
	Reason string        `json:"reason"`
	// DownloadedWhole says why its registry was no longer asked for ranges.
	DownloadedWhole string `json:"downloadedWhole,omitempty"`
	Cost
}

// Report covers the life of one process.
type Report struct {
	Lazy bool `json:"lazy"`
	// Reason says why no layer can be.
	Reason       string  `json:"reason,omitempty"`
	Layers       []Layer `json:"layers"`
	Total        Cost    `json:"total"`
	ReadFailures int64   `json:"readFailures"`
}

// Ledger is safe for concurrent use.
type Ledger struct {
	mu     sync.Mutex
	report Report // without its layers
	layers *simplelru.LRU[digest.Digest, *Layer]
	served map[Way]int64
	// collect brings in what another process has counted.
	collect func(context.Context)
}

// New returns an empty ledger.
func New() *Ledger {
	layers, _ := simplelru.NewLRU[digest.Digest, *Layer](maxLayers, nil) // the size is positive
	return &Ledger{report: Report{Lazy: true}, layers: layers, served: map[Way]int64{}, collect: func(context.Context) {}}
}

// BeforeReports sets what is called to bring the ledger up to date.
func (l *Ledger) BeforeReports(collect func(context.Context)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.collect = collect
}

// TurnedOff records why no layer can be lazy.
func (l *Ledger) TurnedOff(reason error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.report.Lazy, l.report.Reason = false, reason.Error()
}

// layer needs the lock. It leaves the layers in the order in which they were first met.
func (l *Ledger) layer(blob digest.Digest) *Layer {
	layer, ok := l.layers.Peek(blob)
	if !ok {
		layer = &Layer{Digest: blob, Way: Unused, Reason: "no step has needed its files"}
		l.layers.Add(blob, layer)
	}
	return layer
}

// Serve records a layer's new way. A size of zero is unknown.
func (l *Ledger) Serve(blob digest.Digest, size int64, way Way, reason string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	layer := l.layer(blob)
	if layer.Way != way {
		l.served[way]++
	}
	layer.Size, layer.Way, layer.Reason = max(layer.Size, size), way, reason
}

// WayOf returns what Serve was last told.
func (l *Ledger) WayOf(blob digest.Digest) Way {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.layer(blob).Way
}

// Extracted records that BuildKit extracts a layer, unless that is known with a better reason.
func (l *Ledger) Extracted(blob digest.Digest, size int64) {
	l.mu.Lock()
	reason, isKnown := "BuildKit did not offer it for mounting", l.layer(blob).Way == Extracted
	if !l.report.Lazy {
		reason = "lazy layers are off"
	}
	l.mu.Unlock()
	if !isKnown {
		l.Serve(blob, size, Extracted, reason)
	}
}

// DownloadedWhole records why a blob was.
func (l *Ledger) DownloadedWhole(blob digest.Digest, why error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.layer(blob).DownloadedWhole = why.Error()
}

// Charge adds to a layer's cost.
func (l *Ledger) Charge(blob digest.Digest, cost Cost) {
	l.mu.Lock()
	defer l.mu.Unlock()
	layer := l.layer(blob)
	layer.Cost, l.report.Total = layer.Plus(cost), l.report.Total.Plus(cost)
}

// Costs returns each layer's, without asking another process.
func (l *Ledger) Costs() map[digest.Digest]Cost {
	l.mu.Lock()
	defer l.mu.Unlock()
	costs := make(map[digest.Digest]Cost, l.layers.Len())
	for _, layer := range l.layers.Values() {
		costs[layer.Digest] = layer.Cost
	}
	return costs
}

// Waited adds to the time that builds have waited for a layer.
func (l *Ledger) Waited(blob digest.Digest, wait time.Duration) {
	l.Charge(blob, Cost{WaitedSeconds: wait.Seconds()})
}

// ReadFailed counts a read that ended in an error.
func (l *Ledger) ReadFailed() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.report.ReadFailures++
}

// Report lists the layers in the order in which they were met.
func (l *Ledger) Report(ctx context.Context) Report {
	l.mu.Lock()
	collect := l.collect
	l.mu.Unlock()
	collect(ctx)

	l.mu.Lock()
	defer l.mu.Unlock()
	report := l.report
	report.Layers = make([]Layer, 0, l.layers.Len())
	for _, layer := range l.layers.Values() {
		report.Layers = append(report.Layers, *layer)
	}
	return report
}
