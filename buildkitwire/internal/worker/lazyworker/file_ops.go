package lazyworker

import (
	"context"
	"slices"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// FileOp runs one of BuildKit's file operations, such as COPY, on the given inputs.
type FileOp func(inputs []solver.Result) ([]solver.Result, error)

// RunFileOp downloads a file operation's files together, and fails the step if the FUSE server dies while it runs.
func (w *Worker) RunFileOp(ctx context.Context, step builds.Step, v solver.Vertex, inputs []solver.Result, run FileOp) (
	[]solver.Result, error,
) {
	check, meter := w.Guard(), w.startMeter()
	defer meter.charge(ctx, step)
	defer w.showWaits(ctx, step.Sessions)()
	for i, input := range compat.InputsOf(v) {
		meter.include(w.fetchFiles(ctx, compat.RefOfResult(inputs[i]), step.Sessions, input.Selected))
	}
	results, err := w.copyInBulk(ctx, step.Sessions, v, inputs, run)
	if results == nil && err == nil {
		results, err = run(inputs)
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

// copyInBulk returns neither results nor an error if BuildKit must do the whole operation.
func (w *Worker) copyInBulk(ctx context.Context, group session.Group, v solver.Vertex, inputs []solver.Result, run FileOp) (
	results []solver.Result, _ error,
) {
	described, ok := compat.DirectoryCopyOf(v)
	if !ok {
		return nil, nil
	}
	source, _ := inputs[described.Source].Sys().(*worker.WorkerRef)
	var base cache.ImmutableRef
	if described.Base >= 0 {
		base = compat.RefOfResult(inputs[described.Base])
	}
	runOnMarkers := func(marked cache.ImmutableRef) (err error) {
		inputs := slices.Clone(inputs)
		inputs[described.Source] = worker.NewWorkerRefResult(marked, source.Worker)
		results, err = run(inputs)
		compat.ReleaseFailedStep(err)
		return err
	}
	selected := compat.InputsOf(v)[described.Source].Selected
	err := w.withFiles(ctx, source.ImmutableRef, group, selected, func(files protocol.FilesRequest) error {
		c := &bulkCopy{DirectoryCopy: described, worker: w, group: group, files: files}
		if err := c.chooseDirs(ctx, base); err != nil || len(c.dirs) == 0 {
			return err
		}
		if err := c.withMarkers(ctx, source.ImmutableRef, runOnMarkers); err != nil {
			return err
		}
		return c.fill(ctx, compat.RefOfResult(results[0]))
	})
	if err != nil {
		releaseAll(ctx, results)
		return nil, fallBackToBuildKit(ctx, "copied", err)
	}
	return results, nil
}
