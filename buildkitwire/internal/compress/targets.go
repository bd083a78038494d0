package compress

import (
	"cmp"
	"context"
	"slices"

	"github.com/moby/buildkit/util/compression"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Sender is a cache or a repository that accepts blobs before the export. A blob is referred to only by the export.
type Sender interface {
	// SendEarly starts uploading a blob, and must not block. ctx ends when the build ends.
	SendEarly(ctx context.Context, blob *Blob)
}

// Target is one of a build's caches or images whose layers we compress.
type Target struct {
	pipeline  *pipeline
	format    format
	sender    Sender // may be nil
	allStages bool
	sent      syncmap.Map[*job, struct{}]
}

// ForCache returns the compression for a cache of the build that ctx belongs to. sender may be nil.
func (c *Converter) ForCache(ctx context.Context, config compression.Config, allStages bool, sender Sender) compression.Config {
	t := addTarget(ctx, &Target{format: formatOf(sharedFrames, config), sender: sender, allStages: allStages})
	config.Type = compressionType{compression.Zstd, t}
	return config
}

// ForImage is like ForCache, but for an image. It uses a layout that podman and stargz-snapshotter can read lazily.
func (c *Converter) ForImage(ctx context.Context, config compression.Config, sender Sender) compression.Config {
	config.Type = compressionType{compression.Zstd, addTarget(ctx, &Target{format: formatOf(framePerChunk, config), sender: sender})}
	return config
}

// ForGzipImage returns the target for a gzip image. A layer has one blob of its own, so the first such image sets the level.
func (c *Converter) ForGzipImage(ctx context.Context, config compression.Config, sender Sender) *Target {
	t := &Target{format: formatOf(gzipBlocks, config), sender: sender}
	if first := builds.StateOf[*pipeline](builds.Exporting(ctx)).firstTarget(gzipBlocks); first != nil {
		t.format = first.format
	}
	return addTarget(ctx, t)
}

func addTarget(ctx context.Context, t *Target) *Target {
	p := builds.StateOf[*pipeline](builds.Exporting(ctx))
	p.mu.Lock()
	defer p.mu.Unlock()
	t.pipeline, p.targets = p, append(p.targets, t)
	return t
}

// firstTarget returns nil if no target has the layout.
func (p *pipeline) firstTarget(l layout) *Target {
	p.mu.Lock()
	defer p.mu.Unlock()
	return firstWith(l, p.demandOf(true).targets)
}

func firstWith(l layout, targets []*Target) *Target {
	if i := slices.IndexFunc(targets, func(t *Target) bool { return t.format.layout == l }); i >= 0 {
		return targets[i]
	}
	return nil
}

// takes reports whether the target can use a job's blob as it is. A cache shares an image's blob whatever its level.
func (t *Target) takes(j *job) bool {
	if t.format.layout == sharedFrames {
		return j.format == t.format || j.format.layout == framePerChunk
	}
	return j.format.layout == t.format.layout
}

// demand is what a layer is compressed for.
type demand struct {
	// formats has gzip, one layout of zstd:chunked, or both in that order.
	formats []format
	targets []*Target
	// isUrgent is set if an export waits for the first format.
	isUrgent bool
	// includesRepeats is set if a repeat must be compressed like any other layer.
	includesRepeats bool
}

func (t *Target) now() demand {
	return demand{formats: []format{t.format}, targets: []*Target{t}, isUrgent: true}
}

// demandOf returns what the build's targets need of a layer. The caller must hold p.mu.
func (p *pipeline) demandOf(isInResult bool) (d demand) {
	d.targets = slices.DeleteFunc(slices.Clone(p.targets), func(t *Target) bool {
		return !t.allStages && !isInResult || t.format.layout == gzipBlocks && p.build.IsReproducible.Load()
	})
	// Prefer an image's layout of zstd:chunked, because caches accept that layout too.
	chunked := cmp.Or(firstWith(framePerChunk, d.targets), firstWith(sharedFrames, d.targets))
	for _, t := range []*Target{firstWith(gzipBlocks, d.targets), chunked} {
		if t != nil {
			d.formats = append(d.formats, t.format)
		}
	}
	return d
}

// withoutGzip returns the demand for a layer that has a blob of its own already.
func (d demand) withoutGzip() demand {
	d.formats = slices.DeleteFunc(slices.Clone(d.formats), func(f format) bool { return f.layout == gzipBlocks })
	return d
}
