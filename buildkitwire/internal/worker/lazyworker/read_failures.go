package lazyworker

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
)

func readFailed(cause error) error { return fmt.Errorf("reading a lazy layer failed: %w", cause) }

// ReadFailureSince returns why a read last failed, or nil if none has since start.
func (w *Worker) ReadFailureSince(start time.Time) *layer.Error {
	w.server.AwaitDeathReport()
	if cause := w.server.LatestSince(start); cause != nil {
		return layer.Classify("", readFailed(cause))
	}
	return nil
}

// Guard returns a check that fails if the FUSE server has died since, under layers that may have been read.
func (w *Worker) Guard() (check func() error) {
	survived := w.server.Guard()
	return func() error {
		if err := survived(); err != nil {
			return readFailed(err)
		}
		return nil
	}
}

// ResolveOp fails a step such as COPY, which has no executor, if the FUSE server dies under it.
func (w *Worker) ResolveOp(v solver.Vertex, bridge frontend.FrontendLLBBridge, sessions *session.Manager, proxy worker.ProxyOpt) (solver.Op, error) {
	op, err := w.Worker.ResolveOp(v, bridge, sessions, proxy)
	if err == nil && compat.CanWrapOp(v) {
		return guardedOp{op, w}, nil
	}
	return op, err
}

type guardedOp struct {
	solver.Op
	worker *Worker
}

func (o guardedOp) CacheMap(ctx context.Context, job solver.JobContext, index int) (*solver.CacheMap, bool, error) {
	keys, done, err := o.Op.CacheMap(ctx, job, index)
	if err != nil {
		return keys, done, err
	}
	keys.Opts = builds.WithUsers(keys.Opts, job)
	for i, dep := range keys.Deps {
		if hash := dep.ComputeDigestFunc; hash != nil { // it reads the files that the step is to copy or mount
			keys.Deps[i].ComputeDigestFunc = func(ctx context.Context, input solver.Result, group session.Group) (digest.Digest, error) {
				defer o.worker.showWaits(ctx, group)()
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

func (o guardedOp) Exec(ctx context.Context, job solver.JobContext, inputs []solver.Result) ([]solver.Result, error) {
	check := o.worker.Guard()
	defer o.worker.showWaits(ctx, job.Session())()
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
