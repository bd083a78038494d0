// Package prefetch fetches files before a step asks for them: the files that any shell needs to start, and the files
// that similar steps have read.
package prefetch

import (
	"context"
	"slices"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

// Profiler prefetches for each step what similar steps have read, and records the step's own reads.
type Profiler struct {
	Locations *locations.Table
	Server    *mountclient.Client

	learning sync.RWMutex // read-locked while a step's reads are being recorded
}

// Run is one step's use of a chain.
type Run struct {
	// HasProfile is set if an access profile lists anything to prefetch for the step.
	HasProfile bool

	profiler *Profiler
	command  profiles.Command
	chain    layer.Chain
	start    fetch.Moment
}

// Begin starts prefetching for a step: what similar steps have read, and the files at the given paths.
func (p *Profiler) Begin(ctx context.Context, command profiles.Command, chain layer.Chain, paths []string) (run Run, err error) {
	run = Run{profiler: p, command: command, chain: chain}
	chain = slices.Clone(chain)
	for i := range chain {
		if known := p.Locations.Get(chain[i].Blob).Profile; known != "" {
			chain[i].Profile = profiles.ForStep(known, command)
			run.HasProfile = run.HasProfile || chain[i].Profile != ""
		}
	}
	run.start, err = p.Server.Prefetch(ctx, chain, paths)
	return run, err
}

// Succeeded records the run's reads in the background. A failed step's reads are not recorded, because the step
// may have stopped at any point.
func (r Run) Succeeded() {
	p := r.profiler
	p.learning.RLock()
	go func() {
		defer p.learning.RUnlock()
		seen, err := p.Server.ReadsSince(context.Background(), r.chain, r.start)
		if err != nil {
			logrus.Warnf("a step's reads are left out of the access profiles: %v", err)
		}
		for blob, chunks := range seen {
			p.Locations.Learn(blob, r.command, chunks)
		}
	}()
}

// Await waits until the profiles have the reads of all steps that have ended.
func (p *Profiler) Await() {
	p.learning.Lock()
	defer p.learning.Unlock()
}
