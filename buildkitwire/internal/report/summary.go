// Package report sums up each build: at the end of its progress, in the log, and as JSON.
package report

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
	"github.com/lazylayer/lazylayer/internal/layer"
)

// summaryKey is the key of the summary in a client's --metadata-file.
const summaryKey = "lazylayer.summary"

// Reporter makes the summaries of a daemon's builds.
type Reporter struct {
	Table *layer.Table
	// File gets a line of JSON for each build, if it is set.
	File      string
	Summaries timeline.Summaries
}

// Summary gathers one build's figures from the features that have them.
type Summary struct {
	file     string
	build    *builds.Build
	progress *timeline.Recorder
	sumUp    func(context.Context, account.Build) account.Summary
	deliver  func(lines []string)
}

// Begin must be followed by [Summary.Publish], because the client's progress stays open until then. It returns nil for
// a client's internal build, such as a probe.
func (r *Reporter) Begin(server controlapi.ControlServer, build *builds.Build) *Summary {
	if build.Request.GetInternal() {
		return nil
	}
	ref := build.Request.GetRef()
	return &Summary{
		file: r.File, build: build, progress: timeline.Record(build.Context(), server, ref),
		sumUp: account.BeginSummary(r.Table), deliver: r.Summaries.Expect(ref),
	}
}

// Publish delivers the summary. It runs before the build returns, because a daemonless builder is stopped right after.
func (s *Summary) Publish(response *controlapi.SolveResponse, hasSucceeded bool) {
	if s == nil {
		return
	}
	var lines []string
	defer func() { s.deliver(lines) }()
	s.build.Try(func() {
		report := s.report(hasSucceeded)
		lines = s.linesOf(report)
		s.save(report.Summary, response)
	})
}

func (s *Summary) report(hasSucceeded bool) timeline.Report {
	b := s.build
	ended := account.Build{
		Ref: b.Request.GetRef(), Started: b.Start, Succeeded: hasSucceeded,
		Misses: b.Misses(), Warnings: b.Warnings(), CacheMounts: cachemounts.Of(b).Summary(),
	}
	for _, used := range b.Layers() {
		ended.Layers = append(ended.Layers, used.Descriptor)
	}
	limited, cancel := context.WithTimeout(context.WithoutCancel(b.Context()), 5*time.Second)
	defer cancel()
	report := timeline.Report{Entries: s.progress.Entries(hasSucceeded), Summary: s.sumUp(limited, ended), Epilogues: b.Epilogues()}
	s.addSteps(&report)
	return report
}

func (s *Summary) linesOf(report timeline.Report) (lines []string) {
	explained := explain.Of(s.build)
	isFromDockerfile := slices.ContainsFunc(report.Summary.Steps, func(step account.Step) bool { return step.Name != "" })
	if !explained.UsesCache() && !isFromDockerfile {
		return nil // a program that sends its own LLB gets stock's progress, which it may parse
	}
	for _, entry := range report.Entries {
		// No step waits for its explanation, so the progress may have closed before a quick last step got one.
		if outcome, _ := explained.OutcomeOf(entry.Vertex); outcome.Line != "" && !s.progress.HasShown(outcome.Line) {
			lines = append(lines, outcome.Line)
		}
	}
	return append(lines, report.Lines()...)
}

func (s *Summary) save(summary account.Summary, response *controlapi.SolveResponse) {
	log := bklog.G(s.build.Context())
	log.WithField("ref", summary.Ref).Info(summary)
	if response != nil {
		if response.ExporterResponse == nil {
			response.ExporterResponse = map[string]string{}
		}
		response.ExporterResponse[summaryKey] = base64.StdEncoding.EncodeToString(summary.JSON())
	}
	if s.file != "" {
		if err := account.AppendToFile(s.file, append(summary.JSON(), '\n')); err != nil {
			log.Warnf("writing the summary file: %v", err)
		}
	}
}

func (s *Summary) addSteps(report *timeline.Report) {
	var exports []timeline.Entry
	report.Steps = map[digest.Digest]account.Step{}
	for _, entry := range report.Entries {
		outcome, isStep := explain.Of(s.build).OutcomeOf(entry.Vertex)
		if !isStep {
			if entry.IsExport() {
				exports = append(exports, entry)
			}
			continue
		}
		step := account.Step{Name: outcome.Name, Result: resultOf(entry, outcome), Cause: outcome.Cause}
		step.Seconds = timeline.Duration(entry).Seconds()
		step.Cost, _ = s.build.StepCosts.Load(entry.Vertex)
		step.WaitedSeconds = min(step.WaitedSeconds, step.Seconds) // reads can wait at the same time
		report.Steps[entry.Vertex], report.Summary.Steps = step, append(report.Summary.Steps, step)
	}
	report.Summary.ExportSeconds, report.Summary.SentBytes = timeline.Duration(exports...).Seconds(), s.build.SentBytes.Load()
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
