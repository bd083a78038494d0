package prefetch

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/origin"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

// WithProfiles returns a copy of a chain in which each layer has the access profile of all steps together. It
// is for a caller that cannot tell which step is running.
func WithProfiles(catalog *origin.Catalog, chain layer.Chain) (_ layer.Chain, anyProfile bool) {
	return withProfiles(catalog, chain, func(profile string) string { return profile })
}

func withProfiles(catalog *origin.Catalog, chain layer.Chain, choose func(profile string) string) (_ layer.Chain, anyProfile bool) {
	chain = slices.Clone(chain)
	for i := range chain {
		if described, _ := catalog.Describe(chain[i].Blob); described.Profile != "" {
			chain[i].Profile = fetch.Profile(choose(string(described.Profile)))
			anyProfile = anyProfile || chain[i].Profile != ""
		}
	}
	return chain, anyProfile
}

// Profiler prefetches for each step what similar steps have read, and records the step's own reads in the catalog.
type Profiler struct {
	Catalog *origin.Catalog
	Server  *mountclient.Client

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
	chain, run.HasProfile = withProfiles(p.Catalog, chain, func(profile string) string { return profiles.ForStep(profile, command) })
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
			p.Catalog.ChangeProfile(blob, func(known string) string { return profiles.Learn(known, r.command, chunks, time.Now()) })
		}
	}()
}

// Await waits until the catalog has the reads of all steps that have ended.
func (p *Profiler) Await() {
	p.learning.Lock()
	defer p.learning.Unlock()
}
