package compat

// What a step does with its inputs, and which step a call is for.

import (
	"context"
	"path"
	"strings"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
)

// Selector names files whose contents go into a step's cache key.
type Selector struct {
	Path string
	// FollowsLink is set if a symlink at Path stands for its target.
	FollowsLink bool
	// With any of these, BuildKit lists the whole input.
	HasWildcard      bool
	Include, Exclude []string
}

// Input is one of a step's.
type Input struct {
	Step digest.Digest
	// IsBase is set if the step's first result has the input's layers below its own.
	IsBase bool
	// IsMounted is set if the step reads the input, and does not merely pass its layers on.
	IsMounted bool
	// Selected is what the step copies or mounts of it.
	Selected []Selector
}

// InputsOf returns one Input for each of v.Inputs.
func InputsOf(v solver.Vertex) []Input {
	definition, _ := v.Sys().(*pb.Op)
	inputs := make([]Input, len(v.Inputs()))
	for i, edge := range v.Inputs() {
		input := Input{Step: edge.Vertex.Digest(), IsBase: definition.GetMerge() != nil, IsMounted: definition.GetMerge() == nil && definition.GetDiff() == nil}
		for _, m := range definition.GetExec().GetMounts() {
			if m.Input == int64(i) && m.MountType == pb.MountType_BIND {
				input.IsBase = input.IsBase || m.Output == 0
				if selector := path.Join("/", m.Selector); isKeyedByContent(m, selector) {
					input.Selected = append(input.Selected, Selector{Path: selector, FollowsLink: true})
				}
			}
		}
		for _, action := range definition.GetFile().GetActions() {
			input.IsBase = input.IsBase || action.Input == int64(i)
			if c := action.GetCopy(); c != nil && action.SecondaryInput == int64(i) {
				input.Selected = append(input.Selected, Selector{
					Path: path.Join("/", c.Src), FollowsLink: c.FollowSymlink,
					HasWildcard: c.AllowWildcard && strings.ContainsAny(c.Src, "*?["), Include: c.IncludePatterns, Exclude: c.ExcludePatterns,
				})
			}
		}
		input.IsBase = input.IsBase && edge.Index == 0
		inputs[i] = input
	}
	return inputs
}

func isKeyedByContent(m *pb.Mount, selector string) bool {
	if m.ContentCache == pb.MountContentCache_OFF || m.ContentCache == pb.MountContentCache_DEFAULT && m.Dest == pb.RootMount {
		return false
	}
	return m.Output == int64(pb.SkipOutput) || m.Readonly || selector == pb.RootMount
}

type stepKey struct{}

// WithStep is for the Exec of a file operation, which hides its step from [StepOf].
func WithStep(ctx context.Context, step digest.Digest) context.Context {
	return context.WithValue(ctx, stepKey{}, step)
}

// StepOf returns the step that is being run or loaded from a cache, or "". Only its progress says so.
func StepOf(ctx context.Context) digest.Digest {
	if step, ok := ctx.Value(stepKey{}).(digest.Digest); ok {
		return step
	}
	writer, _, _ := progress.NewFromContext(ctx)
	defer writer.Close()
	ofStep, ok := writer.(*progress.MultiWriter)
	if !ok {
		return ""
	}
	finder := &stepFinder{}
	ofStep.Add(finder) // it is told all that the step has written so far
	ofStep.Delete(finder)
	return finder.step
}

type stepFinder struct {
	progress.Writer
	step digest.Digest
}

func (f *stepFinder) WriteRawProgress(p *progress.Progress) error {
	if step, _ := p.Meta("vertex"); f.step == "" {
		f.step, _ = step.(digest.Digest)
	}
	return nil
}

// IsStepsRoot reports whether a new record is what a RUN or a COPY writes its layer to.
func IsStepsRoot(record cache.RefMetadata) bool {
	description := record.GetDescription()
	return strings.HasPrefix(description, "mount / from exec ") || strings.HasPrefix(description, "fileop target")
}
