package lazyworker

import (
	"context"

	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/worker"
)

// GuardFileOps fails a step such as COPY, which has no executor, if the FUSE server dies under it.
func (l *Layers) GuardFileOps(w worker.Worker) worker.Worker { return guardedWorker{w, l} }

type guardedWorker struct {
	worker.Worker
	layers *Layers
}

func (w guardedWorker) ResolveOp(v solver.Vertex, bridge frontend.FrontendLLBBridge, sessions *session.Manager, proxy worker.ProxyOpt) (solver.Op, error) {
	op, err := w.Worker.ResolveOp(v, bridge, sessions, proxy)
	// BuildKit asserts the types of the other ops.
	if definition, _ := v.Sys().(*pb.Op); err == nil && definition.GetFile() != nil {
		return guardedOp{op, w.layers}, nil
	}
	return op, err
}

type guardedOp struct {
	solver.Op
	layers *Layers
}

func (o guardedOp) Exec(ctx context.Context, job solver.JobContext, inputs []solver.Result) ([]solver.Result, error) {
	check := o.layers.Guard()
	results, err := o.Op.Exec(ctx, job, inputs)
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
