package explain

// This file has the wrappers through which the explainer learns of Dockerfiles, and of steps that run.

import (
	"context"
	"maps"

	"github.com/moby/buildkit/executor"
	resourcestypes "github.com/moby/buildkit/executor/resources/types"
	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/pb"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// WrapExecutor explains RUN steps. Their ops cannot be wrapped.
func (x *Explainer) WrapExecutor(stock executor.Executor) executor.Executor {
	return explainedExecutor{stock, x}
}

type explainedExecutor struct {
	executor.Executor
	explainer *Explainer
}

func (e explainedExecutor) Run(ctx context.Context, id string, root executor.Mount, mounts []executor.Mount,
	process executor.ProcessInfo, started chan<- struct{},
) (resourcestypes.Recorder, error) {
	defer e.explainer.stepRuns(ctx, compat.StepOf(ctx))()
	return e.Executor.Run(ctx, id, root, mounts, process, started)
}

// WrapOp explains file operations, and returns any other op as it is.
func (x *Explainer) WrapOp(v solver.Vertex, op solver.Op) solver.Op {
	if !compat.CanWrapOp(v) {
		return op
	}
	return explainedOp{op, v, x}
}

type explainedOp struct {
	solver.Op
	vertex    solver.Vertex
	explainer *Explainer
}

func (o explainedOp) Exec(ctx context.Context, job solver.JobContext, inputs []solver.Result) ([]solver.Result, error) {
	defer o.explainer.stepRuns(ctx, o.vertex.Digest())()
	return o.Op.Exec(ctx, job, inputs)
}

// WrapFrontend takes the Dockerfile from a frontend's result. BuildKit runs the result's steps only afterwards.
func (x *Explainer) WrapFrontend(stock frontend.Frontend) frontend.Frontend {
	return watchedFrontend{stock, x}
}

type watchedFrontend struct {
	frontend.Frontend
	explainer *Explainer
}

func (f watchedFrontend) Solve(ctx context.Context, bridge frontend.FrontendLLBBridge, exec executor.Executor, options map[string]string,
	inputs map[string]*pb.Definition, sessionID string, sessions *session.Manager,
) (*frontend.Result, error) {
	result, err := f.Frontend.Solve(ctx, bridge, exec, options, inputs, sessionID, sessions)
	if err != nil || result == nil {
		return result, err
	}
	found := instructionIndex{}
	err = result.EachRef(func(ref solver.ResultProxy) error {
		if ref != nil {
			found.add(ref.Definition(), requestOf(options, len(inputs) > 0))
		}
		return nil
	})
	for _, b := range f.explainer.buildsOf(f.explainer.Builds.Of([]string{sessionID})) {
		b.mu.Lock()
		maps.Copy(b.instructions, found)
		b.mu.Unlock()
	}
	return result, err
}
