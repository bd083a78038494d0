package cachemounts

// A new checkout gives every file a new time, and make or cargo would build everything again. So a step sees an
// unchanged input with the time that its cache mounts have recorded. No layer and no cache key changes.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/buildkit/executor"
	resourcestypes "github.com/moby/buildkit/executor/resources/types"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/toplayer"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// maxCopiedBytes limits the files that get earlier times in one step.
const maxCopiedBytes = 256 << 20

// commandOf sees no secret, because BuildKit adds those to the environment later.
func commandOf(meta *pb.Meta) inputs.Command {
	env := slices.DeleteFunc(slices.Clone(meta.GetEnv()), func(variable string) bool {
		name, _, _ := strings.Cut(strings.ToUpper(variable), "=")
		return strings.HasPrefix(name, "OTEL_") || slices.Contains([]string{
			"HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY", "TRACEPARENT", "TRACESTATE",
		}, name)
	})
	return inputs.CommandOf(meta.GetArgs(), env, []string{meta.GetCwd(), meta.GetUser()})
}

// commandOfStep returns zero for a container that is no step of a build.
func (m *Manager) commandOfStep(vertex digest.Digest) inputs.Command {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range m.steps {
		if s.vertex == vertex {
			return s.command
		}
	}
	return 0
}

// offer has the times that one cache mount lets a step see.
type offer struct {
	times   inputs.Times
	whyNone string
	// isEmpty means that the mount has no output that could look up to date, so any times suit it.
	isEmpty bool
}

// offerEarlierTimes reports whether it has changed the mount's record.
func (m *mount) offerEarlierTimes(step *attempt, sessions []string, changes *inputs.Changes) bool {
	now := time.Now().Unix()
	if m.ages.newest >= now {
		now++
	}
	added := inputs.Step{Command: step.command, Sessions: sessions, Time: now, TracksHeaders: m.ages.tracksHeaders}
	isChanged := m.inputs.AddStep(added, changes)
	offered := offer{isEmpty: m.newestOfAll() == noTime}
	if changes.HasLaterFiles() {
		offered.times, offered.whyNone = m.inputs.EarlierTimes(*changes, m.ages.isCargoTarget)
	}
	if step.offers == nil {
		step.offers = map[string]offer{}
	}
	step.offers[m.record.ID()] = offered
	return isChanged
}

// sharedOffer returns what suits all of the step's mounts.
func (a *attempt) sharedOffer() (times inputs.Times, whyNone string) {
	var offered []inputs.Times
	for _, stepMount := range a.Mounts {
		if !isTimedCacheMount(stepMount) {
			continue
		}
		ref, _ := compat.RefOf(stepMount)
		o, isTracked := a.offers[ref.ID()]
		if !isTracked {
			o.whyNone = fmt.Sprintf("the inputs of the cache mount at %.200q are not recorded", stepMount.Dest)
		}
		if !o.isEmpty {
			offered, whyNone = append(offered, o.times), cmp.Or(whyNone, o.whyNone)
		}
	}
	if len(offered) == 0 || len(a.offers) == 0 {
		return nil, ""
	}
	times = offered[0]
	for _, other := range offered[1:] {
		times = times.Shared(other)
	}
	return times, whyNone
}

// withEarlierTimes returns a Start for the attempts to run c.
func (r Runner) withEarlierTimes(c compat.Container) compat.Start {
	mounts, sources := slices.Clone(c.Mounts), make([]*toplayer.Source, len(c.Mounts))
	for i, stepMount := range c.Mounts {
		if hasLayers(stepMount) {
			sources[i] = &toplayer.Source{Mountable: stepMount.Src, HasOwnSnapshot: hasOwnSnapshot(stepMount)}
			mounts[i].Src = sources[i]
		}
	}
	return func(ctx context.Context, c compat.Container) (resourcestypes.Recorder, error) {
		if err := openTimedMounts(ctx, c.Mounts); err != nil {
			return nil, err
		}
		a := ctx.Value(attemptKey{}).(*attempt)
		r.showEarlierTimes(ctx, a, sources)
		defer r.removeTopLayers(ctx, a, sources)
		c.Mounts = mounts
		return r.Start(ctx, c)
	}
}

// openTimedMounts makes the offers known before the root is mounted. The mounts stay open until the attempt ends.
func openTimedMounts(ctx context.Context, mounts []executor.Mount) error {
	for _, stepMount := range mounts {
		if !isTimedCacheMount(stepMount) {
			continue
		}
		mountable, err := stepMount.Src.Mount(ctx, stepMount.Readonly)
		if err != nil {
			return err
		}
		_, release, err := mountable.Mount()
		if err != nil {
			return err
		}
		if err := release(); err != nil {
			return err
		}
	}
	return nil
}

// showEarlierTimes cannot fail, because the real times only cost a rebuild.
func (m *Manager) showEarlierTimes(ctx context.Context, a *attempt, sources []*toplayer.Source) {
	times, whyNone := a.sharedOffer()
	if times.CountFiles() > 0 {
		count, err := m.addTopLayers(ctx, a, times, sources)
		if err != nil {
			whyNone = err.Error()
			m.removeTopLayers(ctx, a, sources)
		} else if count > 0 {
			builds.Tell(ctx, fmt.Sprintf("unchanged files get the times that they had in an earlier build: %d", count))
		}
	}
	if whyNone != "" {
		builds.Tell(ctx, "unchanged files look new, because "+whyNone)
	}
}

// addTopLayers returns how many regular files have got an earlier time.
func (m *Manager) addTopLayers(ctx context.Context, a *attempt, times inputs.Times, sources []*toplayer.Source) (int, error) {
	view, err := a.view()
	if err != nil {
		return 0, err
	}
	root, release, err := m.layersOf(ctx, a.Mounts[0])
	if err != nil {
		return 0, err
	}
	defer release() //nolint:errcheck // nothing has been mounted
	if root[0].Type != "overlay" {
		return 0, errors.New("the step's root is not on overlayfs")
	}
	byMount := map[int]inputs.Times{}
	for name, earlier := range times {
		i, inTree := view.Locate(name)
		if byMount[i] == nil {
			byMount[i] = inputs.Times{}
		}
		byMount[i][inTree] = earlier
	}
	count, room := 0, int64(maxCopiedBytes)
	for i, source := range sources {
		if byMount[i].CountFiles() == 0 {
			continue
		}
		if source.Top, err = m.newTopLayer(ctx, a.Mounts[i], byMount[i], room); err != nil {
			return 0, err
		}
		count, room = count+source.Top.Files, room-source.Top.Size
	}
	return count, nil
}

func (m *Manager) newTopLayer(ctx context.Context, of executor.Mount, times inputs.Times, room int64) (*toplayer.Layer, error) {
	mounts, release, err := m.layersOf(ctx, of)
	if err != nil {
		return nil, err
	}
	defer release() //nolint:errcheck // nothing has been mounted
	return toplayer.New(ctx, m.topLayersDir(), mounts[0], times, room)
}

// removeTopLayers deletes the copies while the build goes on, because that takes as long as making them.
func (m *Manager) removeTopLayers(ctx context.Context, a *attempt, sources []*toplayer.Source) {
	for _, source := range sources {
		if source == nil || source.Top == nil {
			continue
		}
		top := source.Top
		source.Top = nil
		if err := top.RestoreTimes(); err != nil {
			bklog.G(ctx).Warnf("a step's files may keep earlier times: %v", err)
		}
		remove := func(context.Context) {
			if err := top.Remove(); err != nil {
				bklog.G(ctx).Warnf("removing the copies of a step's files: %v", err)
			}
		}
		if users := m.buildsOf(a.sessions); len(users) > 0 {
			users[0].Go(remove)
		} else {
			remove(ctx)
		}
	}
}

func (m *Manager) topLayersDir() string { return filepath.Join(m.ScratchDir, "lazylayer-times") }

func (m *Manager) clearTopLayers(ctx context.Context) {
	if err := toplayer.RemoveAll(m.topLayersDir()); err != nil {
		bklog.G(ctx).Warnf("clearing what a killed daemon left: %v", err)
	}
}

// noteOverwritten records which of its inputs a step has replaced, as with sed -i. ctx must never be cancelled.
func (m *Manager) noteOverwritten(ctx context.Context, a *attempt) {
	for id := range a.offers {
		i := slices.IndexFunc(a.opened, func(opened openedMount) bool { return opened.record.ID() == id && opened.isWritable })
		if i < 0 {
			continue
		}
		written := a.opened[i].mount
		_ = written.lock(ctx) // cannot fail, because ctx is never cancelled
		if err := written.noteOverwritten(ctx, a); err != nil {
			bklog.G(ctx).Warnf("all inputs of cache mount %s count as changed: %v", written.label(), err)
			_ = written.forgetInputs() // the record in memory is gone even after an error
		}
		written.unlock()
	}
}

func (m *mount) noteOverwritten(ctx context.Context, a *attempt) error {
	view, err := a.view()
	if err != nil || m.inputs == nil {
		return err
	}
	end, isChanged := time.Now().Unix()+1, false
	for i, stepMount := range a.Mounts {
		if !hasOwnSnapshot(stepMount) {
			continue
		}
		mounts, release, err := m.manager.layersOf(ctx, stepMount)
		if err != nil {
			return err
		}
		found, err := m.inputs.NoteOverwritten(view, i, snapshot.UpperDir(mounts[0]), end)
		if err := errors.Join(err, release()); err != nil {
			return err
		}
		isChanged = isChanged || found
	}
	if !isChanged {
		return nil
	}
	return m.saveInputs(ctx)
}
