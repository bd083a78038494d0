package compress

// A build's layers are compressed and sent while its later steps run, so that little is left for its export.

import (
	"context"
	"slices"
	"sync"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/compression"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Sender is a cache that accepts blobs before the export. A blob becomes part of the cache only with the export.
type Sender interface {
	// SendEarly starts uploading a blob, and must not block. ctx ends when the build ends.
	SendEarly(ctx context.Context, blob *Blob)
}

// target is one of a build's caches or images that needs zstd:chunked layers.
type target struct {
	format    format
	sender    Sender // may be nil
	allStages bool
	sent      syncmap.Map[*job, struct{}]
}

// pipeline is the work for one build.
type pipeline struct {
	*Converter
	build   *builds.Build // nil outside a build
	ctx     context.Context
	cancel  context.CancelCauseFunc
	workers sync.WaitGroup

	mu      sync.Mutex
	targets []*target
	jobs    map[jobKey]*job
	failed  []*job
	// queued has the IDs of the records that were queued for early compression. The value says whether the record was
	// queued as part of the build's result.
	queued map[string]bool
	// lastTurn is closed when the most recently queued early compression has finished.
	lastTurn <-chan struct{}

	writing syncmap.Map[string, bool] // like queued, for the records that steps are still writing to
	copies  syncmap.Map[digest.Digest, func() (blobs.Copy, bool)]
	layouts syncmap.Map[digest.Digest, func() (sharesFrames bool, _ error)]
}

// Begin must be called with the context of a Solve call. Call end once its exports are over.
func (c *Converter) Begin(ctx context.Context) (end func()) {
	p := c.newPipeline(ctx)
	c.pipelines.Store(p.build, p)
	return func() {
		c.pipelines.Delete(p.build)
		p.end()
	}
}

func (c *Converter) newPipeline(ctx context.Context) *pipeline {
	p := &pipeline{Converter: c, build: builds.Exporting(ctx), jobs: map[jobKey]*job{}, queued: map[string]bool{}}
	p.ctx, p.cancel = context.WithCancelCause(ctx)
	return p
}

func (p *pipeline) end() {
	p.mu.Lock()
	p.cancel(nil)
	p.mu.Unlock()
	p.workers.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, j := range p.jobs {
		p.leave(j)
	}
	for _, j := range p.failed {
		p.leave(j)
	}
}

// ForCache returns the compression for a cache of the build that ctx belongs to. sender may be nil.
func (c *Converter) ForCache(ctx context.Context, config compression.Config, allStages bool, sender Sender) compression.Config {
	return c.addTarget(ctx, config, &target{format: formatOf(config, true), sender: sender, allStages: allStages})
}

// ForImage is like ForCache, but for an image. It uses a layout that podman and stargz-snapshotter can read lazily.
func (c *Converter) ForImage(ctx context.Context, config compression.Config) compression.Config {
	return c.addTarget(ctx, config, &target{format: formatOf(config, false)})
}

func (c *Converter) addTarget(ctx context.Context, config compression.Config, t *target) compression.Config {
	if p, ok := c.pipelines.Load(builds.Exporting(ctx)); ok {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.targets = append(p.targets, t)
	}
	config.Type = compressionType{compression.Zstd, t}
	return config
}

// jobFor returns the job for a source, and starts sending the job's blob to the given targets. The job may not have
// been started yet.
func (p *pipeline) jobFor(source string, f format, targets ...*target) *job {
	key := jobKey{source, f.sharesFrames}
	p.mu.Lock()
	defer p.mu.Unlock()
	j := p.jobs[key]
	if j != nil && j.hasFailed() {
		j, p.failed = nil, append(p.failed, j)
	}
	if j == nil {
		j = p.join(key, f)
		p.jobs[key] = j
	}
	for _, t := range targets {
		if _, isSent := t.sent.LoadOrStore(j, struct{}{}); !isSent && t.sender != nil {
			t.sender.SendEarly(p.ctx, j.blob)
		}
	}
	return j
}

func (c *Converter) join(key jobKey, f format) *job {
	c.mu.Lock()
	defer c.mu.Unlock()
	j := c.jobs[key]
	if j == nil || j.hasFailed() {
		j = &job{key: key, format: f, blob: newBlob(), done: make(chan struct{})}
		j.ctx, j.cancel = context.WithCancelCause(context.Background())
		if c.jobs == nil {
			c.jobs = map[jobKey]*job{}
		}
		c.jobs[key] = j
	}
	j.users++
	return j
}

func (c *Converter) leave(j *job) {
	c.mu.Lock()
	j.users--
	isLast := j.users == 0
	if isLast && c.jobs[j.key] == j {
		delete(c.jobs, j.key)
	}
	c.mu.Unlock()
	if isLast {
		j.drop()
	}
}

// startEarly queues the layers of a chain that the build's targets will need. The layers are compressed one at a
// time, lowest first.
func (p *pipeline) startEarly(ctx context.Context, ref cache.ImmutableRef, isInResult bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	targets := slices.DeleteFunc(slices.Clone(p.targets), func(t *target) bool { return !t.allStages && !isInResult })
	if wasInResult, isQueued := p.queued[ref.ID()]; len(targets) == 0 || p.ctx.Err() != nil || isQueued && (wasInResult || !isInResult) {
		return
	}
	// Prefer an image's layout if there is an image target, because caches accept that layout too.
	f := targets[max(slices.IndexFunc(targets, func(t *target) bool { return !t.format.sharesFrames }), 0)].format
	if ref.Finalize(ctx) != nil {
		return // the export reports it
	}
	chain, turn, over := ref.LayerChain(), p.lastTurn, make(chan struct{})
	records := slices.DeleteFunc(slices.Clone(chain), func(record cache.ImmutableRef) bool {
		wasInResult, isQueued := p.queued[record.ID()]
		p.queued[record.ID()] = wasInResult || isInResult
		return isQueued && (wasInResult || !isInResult)
	})
	p.lastTurn = over
	p.workers.Go(func() {
		defer close(over)
		defer chain.Release(context.WithoutCancel(ctx)) //nolint:errcheck // the chain holds only cloned refs
		if turn != nil {
			<-turn
		}
		for _, record := range records {
			if p.ctx.Err() == nil && !isForWindows(chain) {
				p.prepare(p.ctx, record, f, false, targets...)
			}
		}
	})
}

// WrappedRecords returns the cache manager to use instead of the worker's own. The wrapper tells the converter when a
// step starts.
func (c *Converter) WrappedRecords() cache.Manager { return records{c.Records, c} }

type records struct {
	cache.Manager
	converter *Converter
}

func (r records) New(ctx context.Context, parent cache.ImmutableRef, group session.Group, options ...cache.RefOption) (cache.MutableRef, error) {
	made, err := r.Manager.New(ctx, parent, group, options...)
	if err != nil || !compat.IsStepsRoot(ctx, made) {
		return made, err
	}
	for _, build := range r.converter.Builds.Of(session.AllSessionIDs(group)) {
		if p, ok := r.converter.pipelines.Load(build); ok {
			isInResult := build.IsInResult(compat.StepOf(ctx))
			p.writing.Store(made.ID(), isInResult)
			if parent != nil {
				p.startEarly(ctx, parent, isInResult)
			}
		}
	}
	return made, nil
}

// StepEnded must be called for each result that BuildKit saves. written is the ID of the record that the step wrote
// to.
func (c *Converter) StepEnded(ref cache.ImmutableRef, written string) {
	for _, p := range c.pipelines.Range {
		if isInResult, ok := p.writing.LoadAndDelete(written); ok {
			p.startEarly(p.ctx, ref, isInResult)
		}
	}
}
