package buildkitwire

import (
	"context"
	"encoding/base64"
	"slices"
	"strings"
	"time"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/timeline"
	"github.com/lazylayer/lazylayer/internal/account"
)

// summaryKey is the key of the summary in a client's --metadata-file.
const summaryKey = "lazylayer.summary"

// buildSummary gathers one build's figures from the packages that have them.
type buildSummary struct {
	ref       string
	file      string
	build     *builds.Build
	explained *explain.Build
	mounts    *cachemounts.Build
	progress  *timeline.Recorder
	sumUp     func(context.Context, account.Build) account.Summary
	deliver   func(lines []string)
}

// beginSummary must be followed by publish, because the client's progress stays open until then.
func (e *extension) beginSummary(ctx context.Context, server controlapi.ControlServer, ref string, build *builds.Build, explained *explain.Build, mounts *cachemounts.Build) *buildSummary {
	return &buildSummary{
		ref: ref, file: e.settings.summaryFile, build: build, explained: explained, mounts: mounts,
		progress: timeline.Record(ctx, server, ref), sumUp: account.BeginSummary(e.table), deliver: e.summaries.Expect(ref),
	}
}

// publish delivers the summary. It runs before the build returns, because a daemonless builder is stopped right after.
func (b *buildSummary) publish(ctx context.Context, response *controlapi.SolveResponse, hasSucceeded bool, copying time.Duration) {
	ended := account.Build{Ref: b.ref, Started: b.build.Start, Succeeded: hasSucceeded, Misses: b.build.Misses()}
	ended.CacheMounts, ended.Warnings = b.mounts.Summary()
	ended.Warnings = append(ended.Warnings, b.build.Warnings()...)
	for _, used := range b.build.Layers() {
		ended.Layers = append(ended.Layers, used.Descriptor)
	}
	limited, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	report := timeline.Report{Entries: b.progress.Entries(hasSucceeded), Summary: b.sumUp(limited, ended), Copying: copying}
	b.addSteps(&report)
	// A program that sends its own LLB and uses no cache gets stock's progress, which it may parse.
	if b.explained.UsesCache() || slices.ContainsFunc(report.Summary.Steps, func(step account.Step) bool { return step.Name != "" }) {
		b.deliver(report.Lines())
	} else {
		b.deliver(nil)
	}

	s := report.Summary
	bklog.G(ctx).WithField("ref", s.Ref).Info(s)
	if response != nil {
		if response.ExporterResponse == nil {
			response.ExporterResponse = map[string]string{}
		}
		response.ExporterResponse[summaryKey] = base64.StdEncoding.EncodeToString(s.JSON())
	}
	if b.file != "" {
		if err := account.AppendToFile(b.file, append(s.JSON(), '\n')); err != nil {
			bklog.G(ctx).Warnf("--%s: %v", summaryFileName, err)
		}
	}
}

func (b *buildSummary) addSteps(report *timeline.Report) {
	var exports []timeline.Entry
	report.Steps = map[digest.Digest]account.Step{}
	for _, entry := range report.Entries {
		outcome, isStep := b.explained.OutcomeOf(entry.Vertex)
		if !isStep {
			if entry.IsExport() {
				exports = append(exports, entry)
			}
			continue
		}
		step := account.Step{Name: outcome.Name, Result: resultOf(entry, outcome), Seconds: timeline.Duration(entry).Seconds(), Cause: outcome.Cause}
		step.Cost, _ = b.build.StepCosts.Load(entry.Vertex)
		step.WaitedSeconds = min(step.WaitedSeconds, step.Seconds) // reads can wait at the same time
		report.Steps[entry.Vertex], report.Summary.Steps = step, append(report.Summary.Steps, step)
	}
	report.Summary.ExportSeconds, report.Summary.SentBytes = timeline.Duration(exports...).Seconds(), b.build.SentBytes.Load()
}

func resultOf(entry timeline.Entry, outcome explain.Outcome) account.Result {
	switch {
	case strings.HasSuffix(entry.Error, context.Canceled.Error()): // the progress has only the error's text
		return account.Cancelled
	case entry.Error != "":
		return account.Failed
	case entry.WasCached && !outcome.HasRun:
		return account.Cached
	default:
		return account.Ran
	}
}
