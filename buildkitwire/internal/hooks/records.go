package hooks

// BuildKit creates a record for a step's layer before the step runs, and saves it as a result afterwards.

import (
	"context"
	"time"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/bases"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/importer"
	"github.com/lazylayer/lazylayer/internal/compat"
)

type records struct {
	cache.Manager
	hooks *Hooks
}

func (r records) New(ctx context.Context, parent cache.ImmutableRef, sessions session.Group, options ...cache.RefOption) (
	cache.MutableRef, error,
) {
	if err := r.hooks.Claims.Confirm(ctx, r.hooks.Builds.Of(session.AllSessionIDs(sessions)), parent); err != nil {
		return nil, err
	}
	made, err := r.Manager.New(ctx, parent, sessions, options...)
	if err != nil {
		return nil, err
	} else if err := bases.Inherit(made, parent); err != nil {
		compat.Release(ctx, made)
		return nil, err
	}
	if made.GetRecordType() == client.UsageRecordTypeCacheMount {
		return r.hooks.Mounts.Created(ctx, made, sessions), nil
	}
	if step, ok := r.hooks.stepWriting(ctx, made, sessions); ok {
		step.WritesTo(made.ID())
		compress.StartEarly(step, parent)
	}
	return made, nil
}

func (r records) GetMutable(ctx context.Context, id string, options ...cache.RefOption) (cache.MutableRef, error) {
	found, err := r.Manager.GetMutable(ctx, id, options...)
	if err != nil || found.GetRecordType() != client.UsageRecordTypeCacheMount {
		return found, err
	}
	return r.hooks.Mounts.Opened(found), nil
}

func (r records) Prune(ctx context.Context, pruned chan client.UsageInfo, rules ...client.PruneInfo) error {
	defer r.hooks.Mounts.ForgetPruned(ctx)
	return r.Manager.Prune(ctx, pruned, rules...)
}

// WrapResults wraps the storage behind the daemon's own cache keys.
func (h *Hooks) WrapResults(stock solver.CacheResultStorage) solver.CacheResultStorage {
	return results{importer.Results{CacheResultStorage: stock}, h}
}

type results struct {
	solver.CacheResultStorage
	hooks *Hooks
}

// Save tells the features that a step has ended, before any other step gets the result.
func (r results) Save(result solver.Result, createdAt time.Time) (solver.CacheResult, error) {
	ref := compat.RefOfResult(result)
	if ref != nil {
		if err := r.hooks.Claims.Saved(ref); err != nil {
			return solver.CacheResult{}, err
		}
	}
	saved, err := r.CacheResultStorage.Save(result, createdAt)
	if ref != nil && err == nil {
		if written, ok := ref.GetEqualMutable(); ok {
			r.hooks.stepEnded(ref, written.ID())
		}
	}
	return saved, err
}

func (h *Hooks) stepEnded(result cache.ImmutableRef, written string) {
	h.Mounts.StepEnded(result, written)
	step, ok := h.Builds.EndStep(written)
	if !ok {
		return
	}
	compress.StartEarly(step, result)
	if h.Lazy != nil {
		h.Lazy.StepEnded(step, result)
	}
}
