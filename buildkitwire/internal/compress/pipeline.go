package compress

// A build's layers are compressed and sent while its later steps run, so that little is left for its export.

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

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
	pipeline  *pipeline
	format    format
	sender    Sender // may be nil
	allStages bool
	sent      syncmap.Map[*job, struct{}]
}

// takes reports whether the target can use a job's blob as it is. A cache shares an image's blob whatever its level.
func (t *target) takes(j *job) bool {
	return !t.format.sharesFrames || !j.format.sharesFrames || j.format.level == t.format.level
}

// demand is what a layer is compressed for.
type demand struct {
	format  format
	targets []*target
	// isUrgent is set if an export waits for the blob.
	isUrgent bool
}

func (t *target) now() demand { return demand{t.format, []*target{t}, true} }

// pipeline is the work for one build.
type pipeline struct {
	*Converter
	build *builds.Build

	mu      sync.Mutex
	targets []*target
	jobs    map[jobKey]*job
	failed  []*job
	// queued has the IDs of the records that were queued for early compression. The value says whether the record was
	// queued as part of the build's result.
	queued map[string]bool
	// lastTurn is closed when the most recently queued early compression has finished.
	lastTurn <-chan struct{}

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

// ForCache returns the compression for a cache of the build that ctx belongs to. sender may be nil.
func (c *Converter) ForCache(ctx context.Context, config compression.Config, allStages bool, sender Sender) compression.Config {
	return c.addTarget(ctx, config, &target{format: formatOf(config, true), sender: sender, allStages: allStages})
}

// ForImage is like ForCache, but for an image. It uses a layout that podman and stargz-snapshotter can read lazily.
func (c *Converter) ForImage(ctx context.Context, config compression.Config) compression.Config {
	return c.addTarget(ctx, config, &target{format: formatOf(config, false)})
}

func (c *Converter) addTarget(ctx context.Context, config compression.Config, t *target) compression.Config {
	p := builds.StateOf[*pipeline](builds.Exporting(ctx))
	p.mu.Lock()
	defer p.mu.Unlock()
	t.pipeline, p.targets = p, append(p.targets, t)
	config.Type = compressionType{compression.Zstd, t}
	return config
}

// compressFor compresses a source. If the build is already compressing it for an image, a cache reuses that blob.
func (p *pipeline) compressFor(ctx context.Context, source tarSource, d demand) (ocispec.Descriptor, error) {
	if j := p.started(source.name, d.format); j != nil {
		d.format = j.format
	}
	j := p.jobFor(source.name, d.format, d.targets)
	if d.isUrgent {
		j.isUrgent.Store(true)
	}
	return j.run(ctx, source.release, func() (ocispec.Descriptor, error) { return p.compress(j, source) })
}

// started returns the build's existing job for a source, if that job's layout is acceptable for f, and otherwise nil.
func (p *pipeline) started(source string, f format) *job {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, sharesFrames := range []bool{false, f.sharesFrames} {
		if j := p.jobs[jobKey{source, sharesFrames}]; j != nil && !j.hasFailed() {
			return j
		}
	}
	return nil
}

// jobFor returns the job for a source, and starts sending the job's blob to the given targets. The job may not have
// been started yet.
func (p *pipeline) jobFor(source string, f format, targets []*target) *job {
	key := jobKey{source, f.sharesFrames}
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
func (p *pipeline) applyLevel(ctx context.Context, chain cache.RefList, remote *solver.Remote, t *target) error {
	hasOtherLevel := map[digest.Digest]bool{}
	p.mu.Lock()
	for _, j := range p.jobs {
		if made, ok := j.blob.Descriptor(); ok && !t.takes(j) {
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
	targets := slices.DeleteFunc(slices.Clone(p.targets), func(t *target) bool { return !t.allStages && !isInResult })
	if len(targets) == 0 || ctx.Err() != nil || p.isQueued(ref, isInResult) {
		return
	}
	// Prefer an image's layout if there is an image target, because caches accept that layout too.
	f := targets[max(slices.IndexFunc(targets, func(t *target) bool { return !t.format.sharesFrames }), 0)].format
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
				p.prepare(ctx, record, demand{f, targets, false})
			}
		}
	})
}

// isQueued is false for a record that was queued only for other stages, once it turns out to be part of the result.
func (p *pipeline) isQueued(record cache.ImmutableRef, isInResult bool) bool {
	wasInResult, ok := p.queued[record.ID()]
	return ok && (wasInResult || !isInResult)
}
