package exporter

// BuildKit runs no export after a failure. This file runs them for the steps that had finished.

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/leaseutil"
	"github.com/moby/buildkit/util/progress"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// These are the times after a failure at which the export does without whatever is not yet compressed, does without
// whatever is not yet uploaded, and gives up.
const compressFor, uploadFor, saveFor = 20 * time.Second, 30 * time.Second, 40 * time.Second

// exports is a build's state.
type exports struct {
	onFailure syncmap.Map[*export, struct{}]
	steps     syncmap.Map[digest.Digest, compat.StepResults]
	saving    sync.Once
}

func (*exports) End() {}

// Begin is a [builds.Feature].
func (*Exporter) Begin(*builds.Build) (builds.State, error) { return new(exports), nil }

// AddStep notes where the builds that share a step will find its results.
func AddStep(users []*builds.Build, step digest.Digest, results compat.StepResults) {
	for _, state := range builds.StatesOf[*exports](users...) {
		state.steps.Store(step, results)
	}
}

// SaveFailed exports what a failed build has finished. It acts at most once for a build, and never fails.
func (x *Exporter) SaveFailed(ctx context.Context, build *builds.Build) {
	state := builds.StateOf[*exports](build)
	state.saving.Do(func() {
		var saves sync.WaitGroup
		for e := range state.onFailure.Range {
			saves.Go(func() { build.Try(func() { e.saveFailed(ctx, build, state) }) })
		}
		saves.Wait()
	})
}

func (e *export) saveFailed(ctx context.Context, build *builds.Build, state *exports) {
	keys, hasRun := state.finished(build, e.isMax)
	if e.hasEnded.Load() || !hasRun && (e.mountOptions == nil || !cachemounts.Of(build).HasOpenedMounts()) {
		return
	}
	start := time.Now()
	ctx, cancel := context.WithTimeoutCause(ctx, saveFor, fmt.Errorf("it has taken more than %s", saveFor))
	defer cancel()
	// The build's progress may have closed, so the summary shows the export's lines.
	messages, ctx, closeMessages := progress.NewContext(ctx)
	e.hasFailed, e.plan = true, plan{isChunked: true}
	e.compressUntil, e.uploader.blobsUntil = start.Add(compressFor), start.Add(uploadFor)
	if err := e.exportKeys(ctx, build, keys); err != nil {
		backend.Warn(ctx, "what the failed build had finished is not exported", err)
	}
	closeMessages(nil)
	build.AddEpilogue(builds.Epilogue{Text: e.Name() + ", after the failure", Took: time.Since(start), Lines: linesOf(build, messages)})
}

func linesOf(build *builds.Build, messages progress.Reader) (lines []string) {
	all, _ := messages.Read(build.Context()) // it has been closed, so one call returns everything
	for _, message := range all {
		if strings.HasPrefix(message.ID, "lazylayer: ") {
			lines = append(lines, message.ID)
		}
	}
	return lines
}

// finished returns the keys of the finished steps that are not below another one. Without isMax, it takes only the steps
// whose layers a successful build would have exported.
func (state *exports) finished(build *builds.Build, isMax bool) (keys []solver.ExportableCacheKey, hasRun bool) {
	isCovered := map[digest.Digest]bool{}
	for _, v := range build.NeededSteps() {
		results, ok := state.steps.Load(v.Digest())
		if !ok || len(v.Inputs()) == 0 || !isMax && !build.IsInResult(v.Digest()) || len(results()) == 0 {
			continue
		}
		outcome, _ := explain.Of(build).OutcomeOf(v.Digest())
		if hasRun = hasRun || outcome.HasRun; !isCovered[v.Digest()] {
			keys = append(keys, results()...)
			for _, below := range builds.AtAndBelow(v) {
				isCovered[below.Digest()] = true
			}
		}
	}
	return keys, hasRun
}

// exportKeys does what BuildKit does with the key of a build's result.
func (e *export) exportKeys(ctx context.Context, build *builds.Build, keys []solver.ExportableCacheKey) error {
	ctx, release, err := leaseutil.WithLease(ctx, e.Converter.Leases, leaseutil.MakeTemporary)
	if err != nil {
		return err
	}
	defer func() { _ = release(context.WithoutCancel(ctx)) }() // a temporary lease also goes at the next start
	// BuildKit may have forgotten the steps, and with them their blobs' sources. The importer knows those too.
	ctx = solver.WithCacheOptGetter(ctx, func(bool, ...any) map[any]any { return map[any]any{} })
	sessions := session.NewGroup(build.Session())
	options := solver.CacheExportOpt{Mode: solver.CacheExportModeMin, Session: sessions, CompressionOpt: &e.compression}
	if e.isMax {
		options.Mode = solver.CacheExportModeMax
	}
	options.ResolveRemotes = func(ctx context.Context, result solver.Result) ([]*solver.Remote, error) {
		ctx, cancel := context.WithDeadline(ctx, e.compressUntil)
		defer cancel()
		remotes, err := result.Sys().(*worker.WorkerRef).GetRemotes(ctx, true, config.RefConfig{Compression: e.compression}, false, sessions)
		if err != nil { // an error would cost the steps below it too
			bklog.G(ctx).Warnf("a step is left out of the export: %v", err)
			builds.Show(ctx, "a step that had finished is not exported, since its layer is not ready")
			return nil, nil
		}
		return remotes, nil
	}
	var failures []error
	for _, key := range keys {
		_, err := key.Exporter.ExportTo(ctx, e, options)
		failures = append(failures, err)
	}
	_, err = e.Finalize(ctx)
	return errors.Join(append(failures, err)...)
}
