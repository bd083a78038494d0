package builds

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
)

// CacheName returns a cache's name for messages. It uses no attribute that could hold a secret.
func CacheName(cacheType string, attributes map[string]string) string {
	for _, key := range []string{"ref", "src", "name", "scope", "bucket", "container"} {
		if value := attributes[key]; value != "" {
			return fmt.Sprintf("%s cache %.200q", cacheType, value)
		}
	}
	return "the " + cacheType + " cache"
}

// Show writes a line of ours to the progress of ctx.
func Show(ctx context.Context, line string) { _ = progress.OneOff(ctx, "lazylayer: "+line)(nil) }

// Tell writes a line to the progress of ctx, and to the log.
func Tell(ctx context.Context, line string) {
	bklog.G(ctx).Info(line)
	Show(ctx, line)
}

// MissPrefix begins each message about a cache hit that could not be used.
const MissPrefix = "the cache cannot be used for this step: "

// Missed notes why a step's cache hit could not be used.
func (b *Build) Missed(step digest.Digest, cause error) {
	b.missedSteps.Store(step, cause)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.misses = append(b.misses, MissPrefix+cause.Error())
}

// MissOf returns why a step's hit could not be used, or nil.
func (b *Build) MissOf(step digest.Digest) error {
	cause, _ := b.missedSteps.Load(step)
	return cause
}

// Misses returns a line for each call of Missed.
func (b *Build) Misses() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.misses)
}

// Warn notes a line for the build's summary.
func (b *Build) Warn(line string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.warnings = append(b.warnings, line)
}

// Warnings returns the lines that were passed to Warn.
func (b *Build) Warnings() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.warnings)
}

// Epilogue is work that the daemon does for a build once BuildKit may have closed its progress.
type Epilogue struct {
	Text string
	Took time.Duration
	// Lines are the work's own messages.
	Lines []string
}

// AddEpilogue notes work for the build's summary.
func (b *Build) AddEpilogue(work Epilogue) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.epilogues = append(b.epilogues, work)
}

// Epilogues returns what was passed to AddEpilogue.
func (b *Build) Epilogues() []Epilogue {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.epilogues)
}
