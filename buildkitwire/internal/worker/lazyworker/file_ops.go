package lazyworker

import (
	"context"
	"slices"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// FileOp is one of BuildKit's file operations, such as COPY.
type FileOp struct {
	Step   builds.Step
	Vertex solver.Vertex
	Inputs []solver.Result
	// Run has BuildKit do the operation on the given inputs.
	Run func([]solver.Result) ([]solver.Result, error)
}

// RunFileOp downloads a file operation's files together, and fails the step if the FUSE server dies while it runs.
func (w *Worker) RunFileOp(ctx context.Context, op FileOp) ([]solver.Result, error) {
	check, meter := w.Guard(), w.startMeter()
	defer meter.charge(ctx, op.Step)
	defer w.showWaits(ctx, op.Step.Sessions)()
	for i, input := range compat.InputsOf(op.Vertex) {
		if input.IsStage {
			meter.include(w.fetchFiles(ctx, compat.RefOfResult(op.Inputs[i]), op.Step.Sessions, input.Selected))
		}
	}
	results, err := w.copyQuickly(ctx, op)
	if results == nil && err == nil {
		results, err = op.Run(op.Inputs)
	}
	if err != nil {
		return results, err
	}
	if err := check(); err != nil {
		releaseAll(ctx, results)
		return nil, err
	}
	return results, nil
}

// showWaits shows in ctx's progress which sources the reads of the group's builds are waiting for.
func (w *Worker) showWaits(ctx context.Context, group session.Group) (stop func()) {
	users := w.builds.Of(session.AllSessionIDs(group))
	return w.waits.Show(ctx, func(blob digest.Digest) bool {
		return slices.ContainsFunc(users, func(b *builds.Build) bool { return b.Uses(blob) })
	})
}

func releaseAll(ctx context.Context, results []solver.Result) {
	for _, result := range results {
		compat.Release(ctx, result)
	}
}

// copyQuickly returns neither results nor an error if BuildKit must do the whole operation.
func (w *Worker) copyQuickly(ctx context.Context, op FileOp) (results []solver.Result, err error) {
	if described, ok := compat.DirectoryCopyOf(op.Vertex); ok {
		results, err = w.copyInBulk(ctx, op, described)
	} else {
		results, err = w.copyMatches(ctx, op)
	}
	if err != nil {
		releaseAll(ctx, results)
		return nil, fallBackToBuildKit(ctx, "copied", err)
	}
	return results, nil
}

func (w *Worker) copyInBulk(ctx context.Context, op FileOp, described compat.DirectoryCopy) (results []solver.Result, _ error) {
	var base cache.ImmutableRef
	if described.Base >= 0 {
		base = compat.RefOfResult(op.Inputs[described.Base])
	}
	source, selected := compat.RefOfResult(op.Inputs[described.Source]), compat.InputsOf(op.Vertex)[described.Source].Selected
	err := w.withFiles(ctx, source, op.Step.Sessions, selected, func(files protocol.FilesRequest) (err error) {
		c := &bulkCopy{DirectoryCopy: described, worker: w, group: op.Step.Sessions, files: files}
		if err := c.chooseDirs(ctx, base); err != nil || len(c.dirs) == 0 {
			return err
		}
		if results, err = w.runCovered(ctx, op, described.Source, c.coverWithMarkers); err != nil {
			return err
		}
		return c.fill(ctx, compat.RefOfResult(results[0]))
	})
	return results, err
}
