package lazyworker

import (
	"context"
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// stepMeter measures how much one step downloads from its layers, and how long its reads wait. Costs are counted per
// layer, so steps that read the same layer at the same time are each charged the combined cost.
type stepMeter struct {
	ctx    context.Context
	worker *Worker
	before map[digest.Digest]layer.Cost

	mu    sync.Mutex
	blobs map[digest.Digest]bool
}

type meterKey struct{}

func (w *Worker) startMeter(ctx context.Context) *stepMeter {
	return &stepMeter{ctx: ctx, worker: w, before: w.table.Costs(), blobs: map[digest.Digest]bool{}}
}

func (m *stepMeter) attachTo(ctx context.Context) context.Context {
	return context.WithValue(ctx, meterKey{}, m)
}

// meterOf returns nil outside a step.
func meterOf(ctx context.Context) *stepMeter {
	m, _ := ctx.Value(meterKey{}).(*stepMeter)
	return m
}

// include does nothing if m is nil.
func (m *stepMeter) include(chain layer.Chain) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range chain {
		if l.IsLazy() {
			m.blobs[l.Blob] = true
		}
	}
}

// stop charges the cost to the step, in each build that has it.
func (m *stepMeter) stop() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.blobs) == 0 { // avoid a needless request to the FUSE server
		return
	}
	var total layer.Cost
	for _, status := range m.worker.table.Report(m.ctx).Layers {
		if m.blobs[status.Digest] {
			total = total.Plus(status.Since(m.before[status.Digest]))
		}
	}
	step := compat.StepOf(m.ctx)
	for _, build := range m.worker.builds.Having(step) {
		build.StepCosts.Store(step, total)
	}
}
