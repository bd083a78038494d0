package lazyworker

import (
	"context"
	"slices"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// ResolveOp wraps file operations such as COPY, which do not go through the executor. The wrapper downloads the step's
// files together, and fails the step if the FUSE server dies while it runs.
func (w *Worker) ResolveOp(v solver.Vertex, bridge frontend.FrontendLLBBridge, sessions *session.Manager, proxy worker.ProxyOpt) (solver.Op, error) {
	op, err := w.Worker.ResolveOp(v, bridge, sessions, proxy)
	if err == nil && compat.CanWrapOp(v) {
		return fileOp{op, w, v, compat.InputsOf(v)}, nil
	}
	return op, err
}

type fileOp struct {
	solver.Op
	worker *Worker
	step   solver.Vertex
	inputs []compat.Input
}

// refOf is nil for scratch.
func refOf(result solver.Result) cache.ImmutableRef {
	if ref, ok := result.Sys().(*worker.WorkerRef); ok {
		return ref.ImmutableRef
	}
	return nil
}

func (o fileOp) CacheMap(ctx context.Context, job solver.JobContext, index int) (*solver.CacheMap, bool, error) {
	keys, done, err := o.Op.CacheMap(ctx, job, index)
	if err != nil {
		return keys, done, err
	}
	keys.Opts = builds.WithUsers(keys.Opts, job)
	for i, dep := range keys.Deps {
		if hash := dep.ComputeDigestFunc; hash != nil { // hash reads the files that the step copies or mounts
			keys.Deps[i].ComputeDigestFunc = func(ctx context.Context, input solver.Result, group session.Group) (digest.Digest, error) {
				defer o.worker.showWaits(ctx, group)()
				if err := o.worker.listForKey(ctx, refOf(input), group, o.inputs[i].Selected, true); err != nil {
					return "", err
				}
				return hash(ctx, input, group)
			}
		}
	}
	return keys, done, nil
}

// showWaits shows in ctx's progress which sources the reads of the group's builds are waiting for.
func (w *Worker) showWaits(ctx context.Context, group session.Group) (stop func()) {
	users := w.builds.Of(session.AllSessionIDs(group))
	return w.waits.Show(ctx, func(blob digest.Digest) bool {
		return slices.ContainsFunc(users, func(b *builds.Build) bool { return b.Uses(blob) })
	})
}

func (o fileOp) Exec(ctx context.Context, job solver.JobContext, inputs []solver.Result) ([]solver.Result, error) {
	check := o.worker.Guard()
	defer o.worker.showWaits(ctx, job.Session())()
	ctx = compat.WithStep(ctx, o.step.Digest())
	meter := o.worker.startMeter(ctx)
	defer meter.stop()
	results, err := o.exec(meter.attachTo(ctx), job, inputs)
	if err != nil {
		return results, err
	}
	if err := check(); err != nil {
		releaseAll(ctx, results)
		return nil, err
	}
	return results, nil
}

func releaseAll(ctx context.Context, results []solver.Result) {
	for _, result := range results {
		_ = result.Release(context.WithoutCancel(ctx))
	}
}

func (o fileOp) exec(ctx context.Context, job solver.JobContext, inputs []solver.Result) ([]solver.Result, error) {
	for i, input := range o.inputs {
		o.worker.FetchFiles(ctx, refOf(inputs[i]), job.Session(), input.Selected)
	}
	if described, ok := compat.DirectoryCopyOf(o.step); ok {
		results, err := o.copyInBulk(ctx, job, inputs, described)
		if err == nil && results != nil {
			return results, nil
		}
		releaseAll(ctx, results)
		if err := fallBackToBuildKit(ctx, "copied", err); err != nil {
			return nil, err
		}
	}
	return o.Op.Exec(ctx, job, inputs)
}

// copyInBulk returns no results if a bulk copy would gain nothing.
func (o fileOp) copyInBulk(ctx context.Context, job solver.JobContext, inputs []solver.Result, described compat.DirectoryCopy) (results []solver.Result, _ error) {
	source, _ := inputs[described.Source].Sys().(*worker.WorkerRef)
	var base cache.ImmutableRef
	if described.Base >= 0 {
		base = refOf(inputs[described.Base])
	}
	err := o.worker.withFiles(ctx, source.ImmutableRef, job.Session(), o.inputs[described.Source].Selected, func(files protocol.FilesRequest) error {
		c := &bulkCopy{DirectoryCopy: described, worker: o.worker, group: job.Session(), files: files}
		if err := c.chooseDirs(ctx, base); err != nil || len(c.dirs) == 0 {
			return err
		}
		err := c.withMarkers(ctx, source.ImmutableRef, func(marked cache.ImmutableRef) (err error) {
			inputs := slices.Clone(inputs)
			inputs[described.Source] = worker.NewWorkerRefResult(marked, source.Worker)
			if results, err = o.Op.Exec(ctx, job, inputs); err != nil {
				compat.ReleaseFailedStep(err)
			}
			return err
		})
		if err != nil {
			return err
		}
		return c.fill(ctx, refOf(results[0]))
	})
	return results, err
}
