package hooks

// A RUN is hooked in the executor, because its op cannot be wrapped. A file operation such as COPY has no executor.

import (
	"context"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/executor"
	resourcestypes "github.com/moby/buildkit/executor/resources/types"
	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/worker"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/exporter"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/compat"
)

func (w hookedWorker) ResolveOp(v solver.Vertex, bridge frontend.FrontendLLBBridge, manager *session.Manager,
	proxy worker.ProxyOpt,
) (solver.Op, error) {
	sessions := compat.SessionsOf(bridge)
	users := w.hooks.Builds.Of(session.AllSessionIDs(sessions))
	builds.AddVertex(v, users)
	exporter.AddStep(users, v.Digest(), compat.ResultsOf(bridge))
	w.hooks.Mounts.AddVertex(v, sessions)
	op, err := w.Worker.ResolveOp(v, bridge, manager, proxy)
	if err != nil || !compat.CanWrapOp(v) {
		return op, err
	}
	return fileOp{op, v, w.hooks}, nil
}

type stepExecutor struct {
	executor.Executor
	hooks *Hooks
}

// Run passes a container to the cache mounts, which may start it several times, then to the lazy layers, then to stock.
func (e stepExecutor) Run(ctx context.Context, id string, root executor.Mount, mounts []executor.Mount,
	process executor.ProcessInfo, started chan<- struct{},
) (resourcestypes.Recorder, error) {
	h := e.hooks
	_, sessions := compat.RefOf(root)
	step := h.Builds.Step(ctx, compat.StepOf(ctx), sessions)
	explain.StepRuns(step)
	mounts = append([]executor.Mount{root}, mounts...)
	if err := h.Claims.RunStarts(ctx, step.Builds, mounts); err != nil {
		return nil, err
	}
	start := compat.StartWith(e.Executor)
	if h.Lazy != nil {
		start = h.Lazy.Watched(step, start)
	}
	runner := cachemounts.Runner{Manager: h.Mounts, HookedRecords: h.stock.CacheMgr, Start: start}
	container := compat.Container{ID: id, Mounts: mounts, Process: process, Started: started}
	return runner.Run(ctx, container)
}

type fileOp struct {
	solver.Op
	vertex solver.Vertex
	hooks  *Hooks
}

func (o fileOp) CacheMap(ctx context.Context, job solver.JobContext, index int) (*solver.CacheMap, bool, error) {
	keys, done, err := o.Op.CacheMap(ctx, job, index)
	if err != nil {
		return nil, false, err
	}
	keys.Opts = builds.WithUsers(keys.Opts, job)
	for i, input := range compat.InputsOf(o.vertex) {
		if hash := keys.Deps[i].ComputeDigestFunc; hash != nil && input.IsStage && o.hooks.Lazy != nil {
			keys.Deps[i].ComputeDigestFunc = o.hooks.Lazy.WithListing(hash, o.vertex, i)
		}
	}
	return keys, done, nil
}

// fileStepKey passes a file operation's step to its inner calls, which do not carry the step's progress.
type fileStepKey struct{}

func (o fileOp) Exec(ctx context.Context, job solver.JobContext, inputs []solver.Result) ([]solver.Result, error) {
	h := o.hooks
	step := h.Builds.Step(ctx, o.vertex.Digest(), job.Session())
	explain.StepRuns(step)
	ctx = context.WithValue(ctx, fileStepKey{}, step)
	exec := func(inputs []solver.Result) ([]solver.Result, error) { return o.Op.Exec(ctx, job, inputs) }
	if h.Lazy == nil {
		return exec(inputs)
	}
	return h.Claims.RunFileOp(ctx, step.Builds, inputs, func() ([]solver.Result, error) {
		return h.Lazy.RunFileOp(ctx, lazyworker.FileOp{Step: step, Vertex: o.vertex, Inputs: inputs, Run: exec})
	})
}

// stepWriting returns the step whose layer goes into a record that was created with ctx.
func (h *Hooks) stepWriting(ctx context.Context, record cache.RefMetadata, sessions session.Group) (_ builds.Step, ok bool) {
	if compat.IsRunsRoot(record) {
		return h.Builds.Step(ctx, compat.StepOf(ctx), sessions), true
	}
	step, ok := ctx.Value(fileStepKey{}).(builds.Step)
	return step, ok
}
