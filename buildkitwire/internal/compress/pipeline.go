package compress

// A build's layers are compressed and sent while its later steps run, so that little is left for its export.

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// pipeline is the work for one build.
type pipeline struct {
	*Converter
	build *builds.Build

	mu      sync.Mutex
	targets []*Target
	jobs    map[jobKey]*job
	failed  []*job
	// queued has the IDs of the records that were queued for early compression. The value says whether the record was
	// queued as part of the build's result.
	queued map[string]bool
	// lastTurn is closed when the most recently queued early compression has finished.
	lastTurn <-chan struct{}

	// repeats has the imported blobs of the layers that are repeats, by record.
	repeats syncmap.Map[string, blobs.Copy]
	copies  syncmap.Map[digest.Digest, func() (blobs.Copy, bool)]
	layouts syncmap.Map[digest.Digest, func() (sharesFrames bool, _ error)]
}

// Begin is a [builds.Feature].
func (c *Converter) Begin(build *builds.Build) (builds.State, error) {
	return &pipeline{Converter: c, build: build, jobs: map[jobKey]*job{}, queued: map[string]bool{}}, nil
}

// End drops the jobs that no other build uses.
func (p *pipeline) End() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, j := range p.jobs {
		p.shared.leave(j)
	}
	for _, j := range p.failed {
		p.shared.leave(j)
	}
}

// compressFor compresses a source, and returns its blob in the demand's first format. If the build is already compressing
// it for a zstd:chunked image, a cache reuses that blob.
func (p *pipeline) compressFor(ctx context.Context, source tarSource, d demand) (ocispec.Descriptor, error) {
	var jobs []*job
	for _, f := range d.formats {
		if j := p.started(source.name, f); j != nil {
			f = j.format
		}
		jobs = append(jobs, p.jobFor(source.name, f, d.targets))
	}
	j := jobs[0]
	if d.isUrgent || p.build.IsShipping.Load() {
		j.isUrgent.Store(true)
	}
	if err := runJobs(ctx, jobs, source.release, func(one *pass) error { return p.compress(one, source) }); err != nil {
		return ocispec.Descriptor{}, err
	}
	if j.tarStart != "" && source.isOfStep {
		p.build.Starts.Store(manifests.DiffID(j.desc), j.tarStart)
	}
	return j.desc, nil
}

// started returns the build's existing job for a source, if that job's layout is acceptable for f, and otherwise nil.
func (p *pipeline) started(source string, f format) *job {
	p.mu.Lock()
	defer p.mu.Unlock()
	accepted := []format{f}
	if f.layout == sharedFrames {
		accepted = []format{{layout: framePerChunk}, f}
	}
	for _, f := range accepted {
		if j := p.jobs[keyOf(source, f)]; j != nil && !j.hasFailed() {
			return j
		}
	}
	return nil
}

// jobFor returns the job for a source, and starts sending the job's blob to the given targets. The job may not have
// been started yet.
func (p *pipeline) jobFor(source string, f format, targets []*Target) *job {
	key := keyOf(source, f)
	p.mu.Lock()
	defer p.mu.Unlock()
	j := p.jobs[key]
	if j != nil && j.hasFailed() {
		j, p.failed = nil, append(p.failed, j)
	}
	if j == nil {
		j = p.shared.join(key, f)
		p.jobs[key] = j
	}
	for _, t := range targets {
		if _, isSent := t.sent.LoadOrStore(j, struct{}{}); !isSent && t.sender != nil && t.takes(j) {
			t.sender.SendEarly(p.build.CountUploads(p.build.Context()), j.blob)
		}
	}
	return j
}

// applyLevel compresses again the blobs of a chain that were just made for a cache with another level.
func (p *pipeline) applyLevel(ctx context.Context, chain cache.RefList, remote *solver.Remote, t *Target) error {
	hasOtherLevel := map[digest.Digest]bool{}
	p.mu.Lock()
	for _, j := range p.jobs {
		if made, ok := j.blob.Descriptor(); ok && j.format.layout == sharedFrames && !t.takes(j) {
			hasOtherLevel[made.Digest] = true
		}
	}
	p.mu.Unlock()
	for i, desc := range remote.Descriptors {
		if !hasOtherLevel[desc.Digest] {
			continue
		}
		source := p.decompressed(desc)
		source.name += fmt.Sprintf(" at level %d", t.format.level)
		own, err := p.compressFor(ctx, source, t.now())
		if err == nil && own.Digest != desc.Digest {
			err = compat.AddVariant(ctx, p.Store, p.Leases, chain[i], own)
		}
		if err != nil {
			return err
		}
		provider := contentutil.NewMultiProvider(remote.Provider)
		provider.Add(own.Digest, p.Store)
		remote.Descriptors[i], remote.Provider = compat.WithCreationTimeOf(desc, own), provider
	}
	return nil
}

// StartEarly queues the layers of a step's base, or of its result, for the caches and images that will need them. ref
// is nil for scratch.
func StartEarly(step builds.Step, ref cache.ImmutableRef) {
	if ref == nil {
		return
	}
	for _, p := range builds.StatesOf[*pipeline](step.Builds...) {
		p.build.Try(func() { p.queue(ref, p.build.IsInResult(step.Digest)) })
	}
}

// queue compresses a chain's layers one at a time, lowest first.
func (p *pipeline) queue(ref cache.ImmutableRef, isInResult bool) {
	ctx := p.build.Context()
	p.mu.Lock()
	defer p.mu.Unlock()
	d := p.demandOf(isInResult)
	if len(d.targets) == 0 || ctx.Err() != nil || p.isQueued(ref, isInResult) {
		return
	}
	if ref.Finalize(ctx) != nil {
		return // the export reports it
	}
	chain, turn, over := ref.LayerChain(), p.lastTurn, make(chan struct{})
	records := slices.DeleteFunc(slices.Clone(chain), func(r cache.ImmutableRef) bool { return p.isQueued(r, isInResult) })
	for _, record := range records {
		p.queued[record.ID()] = isInResult
	}
	p.lastTurn = over
	p.build.Go(func(ctx context.Context) {
		defer close(over)
		defer compat.Release(ctx, chain)
		if turn != nil {
			<-turn
		}
		for _, record := range records {
			if ctx.Err() == nil && !isForWindows(chain) {
				p.prepare(ctx, record, d)
			}
		}
	})
}

// isQueued is false for a record that was queued only for other stages, once it turns out to be part of the result.
func (p *pipeline) isQueued(record cache.ImmutableRef, isInResult bool) bool {
	wasInResult, ok := p.queued[record.ID()]
	return ok && (wasInResult || !isInResult)
}
