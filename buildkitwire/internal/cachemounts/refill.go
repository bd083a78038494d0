package cachemounts

// A step may rely on what an earlier step of its build put into a mount, or found there. If the mount has been emptied
// in between, those earlier steps run again first. Only what they write to cache mounts is kept.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/executor"
	gateway "github.com/moby/buildkit/frontend/gateway/container"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver/llbsolver/mounts"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/util/bklog"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// lostWritesKey marks the result of a step whose writes to a cache mount were lost. It is part of the format.
const lostWritesKey = "lazylayer.lost-writes-v1"

var errEmptied = errors.New("it was emptied after an earlier step had used it")

// writer is a step of a running build that has succeeded with a writable cache mount.
type writer struct {
	sessions session.Group
	// builds had the step when it ran. A build leaves sessions as soon as its last step has ended.
	builds      []*Build
	meta        executor.Meta
	mounts      []savedMount // the root first
	fingerprint steplist.Hash

	// Guarded by the manager's lock.
	resets map[*mount]int64 // of each mount, when the step last wrote to it
	result string           // the ID of the step's result
}

// savedMount describes one of a step's mounts without keeping its record open.
type savedMount struct {
	executor.Mount
	// record is empty for a secret, an SSH socket or a tmpfs. Src then stays valid.
	record string
	// parent is set for a writable record that starts from another.
	parent     string
	cacheID    string
	isWritable bool
}

func (m *Manager) noteWriter(a *attempt) {
	w := &writer{
		sessions: a.sessions, builds: m.buildsOf(a.sessions), meta: a.Process.Meta, fingerprint: a.fingerprint(),
		resets: map[*mount]int64{},
	}
	for _, opened := range a.opened {
		if opened.isWritable {
			w.resets[opened.mount] = opened.resetsAtStart
		}
	}
	for _, stepMount := range a.Mounts {
		saved := savedMount{Mount: stepMount}
		if ref, _ := compat.RefOf(stepMount); ref != nil {
			_, saved.isWritable = ref.(cache.MutableRef)
			saved.record, saved.Src = ref.ID(), nil
			saved.parent, _ = compat.ParentOf(ref)
			saved.cacheID, _ = compat.CacheMountID(ref)
		}
		w.mounts = append(w.mounts, saved)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.writers = append(m.writers, w)
}

// StepEnded is called with each result that BuildKit saves, and the ID of the record that the step wrote to.
func (m *Manager) StepEnded(result cache.ImmutableRef, written string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, w := range m.writers {
		if w.mounts[0].record == written {
			w.result = result.ID()
		}
	}
}

// belongsTo reports whether a build had the step when it ran, or has joined it since.
func (w *writer) belongsTo(b *Build) bool { return slices.Contains(w.builds, b) || b.IsIn(w.sessions) }

// lostWriters returns, in order, the steps of the given builds whose writes to a mount that isWanted accepts are gone.
func (m *Manager) lostWriters(users []*Build, isWanted func(*mount) bool) (lost []*writer) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, w := range m.writers {
		isLost := false
		for written, resets := range w.resets {
			isLost = isLost || isWanted(written) && written.resets.Load() != resets
		}
		if isLost && slices.ContainsFunc(users, w.belongsTo) {
			lost = append(lost, w)
		}
	}
	return lost
}

func (m *mount) lostWriters(users []*Build) []*writer {
	return m.manager.lostWriters(users, func(other *mount) bool { return other == m })
}

// refill repeats the earlier steps that had the mount, on behalf of the container that now waits for it.
func (r Runner) refill(ctx context.Context, emptied *mount, waiting compat.Container, sessions session.Group) error {
	if err := emptied.refilling.Acquire(ctx, 1); err != nil {
		return err
	}
	defer emptied.refilling.Release(1)
	for _, w := range emptied.lostWriters(r.buildsOf(sessions)) {
		builds.Show(ctx, fmt.Sprintf("an earlier step runs again, to fill cache mount %s", emptied.label()))
		resets := emptied.resets.Load()
		if err := r.repeat(ctx, w, waiting); ctx.Err() != nil {
			return context.Cause(ctx)
		} else if err != nil {
			// Leave the cause's type behind, because it is not the waiting step's exit code.
			failure := fmt.Errorf("cache mount %s: %w, and that step has now failed: %s",
				emptied.label(), errEmptied, err.Error())
			return layer.WithRetryText(failure)
		}
		r.mu.Lock()
		w.resets[emptied] = resets
		r.mu.Unlock()
		if emptied.resets.Load() != resets { // emptied again, so the waiting step must start over
			break
		}
	}
	return nil
}

// repeat runs a step again on new snapshots, and shows its output as part of the waiting container's.
func (r Runner) repeat(ctx context.Context, w *writer, waiting compat.Container) error {
	var again compat.Container
	again.Process = executor.ProcessInfo{Meta: w.meta, Stdout: waiting.Process.Stdout, Stderr: waiting.Process.Stderr}
	for _, saved := range w.mounts {
		held := slices.IndexFunc(waiting.Mounts, func(m executor.Mount) bool {
			ref, _ := compat.RefOf(m)
			return ref != nil && ref.ID() == saved.record
		})
		if held >= 0 {
			saved.Src = waiting.Mounts[held].Src
		} else if saved.record != "" {
			ref, err := r.reopen(ctx, saved, w.sessions)
			if err != nil {
				return err
			}
			defer compat.Release(ctx, ref)
			saved.Src = gateway.MountWithSession(ref, w.sessions).Src
		}
		again.Mounts = append(again.Mounts, saved.Mount)
	}
	recorder, err := r.run(ctx, again, w)
	if recorder != nil {
		recorder.Close()
	}
	return err
}

// reopen opens a read-only record or a cache mount again. It replaces any other record with a new one.
func (r Runner) reopen(ctx context.Context, saved savedMount, sessions session.Group) (_ cache.Ref, err error) {
	if !saved.isWritable {
		return r.Records.Get(ctx, saved.record, nil)
	}
	var parent cache.ImmutableRef
	if saved.parent != "" {
		if parent, err = r.Records.Get(ctx, saved.parent, nil); err != nil {
			return nil, err
		}
		defer compat.Release(ctx, parent)
	}
	if saved.cacheID == "" {
		return r.Records.New(ctx, parent, sessions)
	}
	shared := &pb.Mount{Dest: saved.Dest, CacheOpt: &pb.CacheOpt{ID: saved.cacheID}}
	ref, err := mounts.NewMountManager("a repeated step", r.HookedRecords, nil).MountableCache(ctx, shared, parent, sessions)
	if err == nil && ref.ID() != saved.record {
		return nil, errors.Join(fmt.Errorf("another step has locked its mount at %.200q", saved.Dest), ref.Release(ctx))
	}
	return ref, err
}

// withRetryText asks for a retry if a failed read has cost the build what its earlier steps wrote.
func (m *Manager) withRetryText(a *attempt, err error) error {
	users := m.buildsOf(a.sessions)
	hasLost := slices.ContainsFunc(a.opened, func(opened openedMount) bool { return len(opened.lostWriters(users)) > 0 })
	if layer.FaultOf(err) == layer.ServerEnded && hasLost {
		return layer.WithRetryText(err)
	}
	return err
}

// markLostWriters makes the next build run each step whose writes this build could not restore. As a hit, the step
// would leave its mount empty.
func (b *Build) markLostWriters(ctx context.Context) {
	for _, w := range b.manager.lostWriters([]*Build{b}, func(*mount) bool { return true }) {
		b.manager.mu.Lock()
		id := w.result
		b.manager.mu.Unlock()
		result, err := b.manager.Records.Get(ctx, id, nil)
		if err == nil {
			err = errors.Join(result.SetString(lostWritesKey, "true", ""), result.Release(ctx))
		}
		if err != nil {
			bklog.G(ctx).Warnf("a step whose cache mount was emptied may still be a hit: %v", err)
		}
	}
}

// HasLostWrites reports whether a result is, or is built on, that of a step whose writes to a cache mount were lost.
func HasLostWrites(ctx context.Context, result cache.ImmutableRef) bool {
	chain := result.LayerChain()
	defer compat.Release(ctx, chain)
	return slices.ContainsFunc(chain, func(record cache.ImmutableRef) bool { return record.GetString(lostWritesKey) != "" })
}
