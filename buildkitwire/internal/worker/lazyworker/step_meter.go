package lazyworker

import (
	"context"
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// stepMeter measures how much one step downloads from its layers, and how long its reads wait. Costs are counted per
// layer, so steps that read the same layer at the same time are each charged the combined cost.
type stepMeter struct {
	table  *layer.Table
	before map[digest.Digest]layer.Cost

	mu    sync.Mutex
	blobs map[digest.Digest]bool
}

func (w *Worker) startMeter() *stepMeter {
	return &stepMeter{table: w.table, before: w.table.Costs(), blobs: map[digest.Digest]bool{}}
}

func (m *stepMeter) include(chain layer.Chain) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range chain {
		if l.IsLazy() {
			m.blobs[l.Blob] = true
		}
	}
}

// charge records the cost so far in each of the step's builds.
func (m *stepMeter) charge(ctx context.Context, step builds.Step) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.blobs) == 0 { // avoid a needless request to the FUSE server
		return
	}
	var total layer.Cost
	for _, status := range m.table.Report(ctx).Layers {
		if m.blobs[status.Digest] {
			total = total.Plus(status.Since(m.before[status.Digest]))
		}
	}
	for _, build := range step.Builds {
		build.StepCosts.Store(step.Digest, total)
	}
}
