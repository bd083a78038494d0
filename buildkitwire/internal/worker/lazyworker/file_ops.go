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
)

// ResolveOp wraps a step such as COPY, which has no executor. Its files are fetched together, and it fails if the FUSE server dies under it.
func (w *Worker) ResolveOp(v solver.Vertex, bridge frontend.FrontendLLBBridge, sessions *session.Manager, proxy worker.ProxyOpt) (solver.Op, error) {
	op, err := w.Worker.ResolveOp(v, bridge, sessions, proxy)
	if err == nil && compat.CanWrapOp(v) {
		return fileOp{op, w, v.Digest(), compat.InputsOf(v)}, nil
	}
	return op, err
}

type fileOp struct {
	solver.Op
	worker *Worker
	step   digest.Digest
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
		if hash := dep.ComputeDigestFunc; hash != nil { // it reads the files that the step is to copy or mount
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

// showWaits has the progress of ctx say whom the reads of some builds' layers are waiting for.
func (w *Worker) showWaits(ctx context.Context, group session.Group) (stop func()) {
	users := w.builds.Of(session.AllSessionIDs(group))
	return w.catalog.ShowWaits(ctx, func(blob digest.Digest) bool {
		return slices.ContainsFunc(users, func(b *builds.Build) bool { return b.Uses(blob) })
	})
}

func (o fileOp) Exec(ctx context.Context, job solver.JobContext, inputs []solver.Result) ([]solver.Result, error) {
	check := o.worker.Guard()
	defer o.worker.showWaits(ctx, job.Session())()
	for i, input := range inputs {
		o.worker.FetchFiles(ctx, refOf(input), job.Session(), o.inputs[i].Selected)
	}
	results, err := o.Op.Exec(compat.WithStep(ctx, o.step), job, inputs)
	if err != nil {
		return results, err
	}
	if err := check(); err != nil {
		for _, result := range results {
			_ = result.Release(context.WithoutCancel(ctx))
		}
		return nil, err
	}
	return results, nil
}
