package compat

// This file finds out which step a progress writer belongs to, and adds entries of our own to the progress.

import (
	"context"
	"sync"
	"time"

	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/identity"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
)

// BuildKit files each progress message under the vertex that its metadata names. ownEntryKey marks ours.
const vertexKey, ownEntryKey = "vertex", "lazylayer.entry"

// StepOf returns the step that is being run or loaded from a cache, or "". Only the progress writer in ctx reveals it.
func StepOf(ctx context.Context) digest.Digest {
	writer, _, _ := progress.NewFromContext(ctx)
	defer writer.Close()
	ofStep, ok := writer.(*progress.MultiWriter)
	if !ok {
		return ""
	}
	finder := &stepFinder{}
	ofStep.Add(finder) // Add replays every message that the step has written so far
	ofStep.Delete(finder)
	return finder.step
}

type stepFinder struct {
	progress.Writer
	step digest.Digest
}

func (f *stepFinder) WriteRawProgress(p *progress.Progress) error {
	if _, isOurs := p.Meta(ownEntryKey); !isOurs && f.step == "" {
		step, _ := p.Meta(vertexKey)
		f.step, _ = step.(digest.Digest)
	}
	return nil
}

// ProgressEntry is a numbered entry in a build's progress, for work that happens between steps. Under a step that has
// ended, such work would have no duration, and each update would make the client print CACHED again.
type ProgressEntry struct {
	writer *progress.MultiWriter
	// End marks the entry as done. It may be called more than once.
	End func()
}

// BeginEntry adds an entry to the progress of ctx. See TestAssumeAStepsProgressCanCarryAnEntryOfItsOwn.
func BeginEntry(ctx context.Context, name string) ProgressEntry {
	vertex := client.Vertex{Digest: digest.FromString(identity.NewID()), Name: name, Started: new(time.Now())}
	parent, _, _ := progress.NewFromContext(ctx)
	writer := progress.NewMultiWriter(progress.WithMetadata(vertexKey, vertex.Digest), progress.WithMetadata(ownEntryKey, true))
	writer.Add(parent)
	// Each message has its own ID. With one ID, the end would replace a start that is still unread, and the client would
	// drop the entry's lines, because they would arrive before the entry.
	_ = writer.Write(identity.NewID(), vertex) // the progress is best effort
	return ProgressEntry{writer, sync.OnceFunc(func() {
		vertex.Completed = new(time.Now())
		_ = writer.Write(identity.NewID(), vertex)
		_ = parent.Close()
	})}
}

// Context returns a context whose progress messages appear under the entry. [StepOf] finds no step in it.
func (e ProgressEntry) Context(ctx context.Context) context.Context {
	return progress.WithProgress(ctx, e.writer)
}
