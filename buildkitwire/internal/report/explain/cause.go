package explain

// This file decides which steps get a line, and checks the causes that need no step list.

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// cause says why a step runs. Its text is empty if an earlier step of the same stage already explains that.
type cause struct {
	text string
	// isUnchanged is set if the step and all below it match the cache's list, but the export has left them out.
	// The first change further up in that stage then gets a line too, since that change is often why the stage is needed.
	isUnchanged bool
}

func because(format string, arguments ...any) cause {
	return cause{text: fmt.Sprintf(format, arguments...)}
}

func (b *Build) causeOf(ctx context.Context, s *step) cause {
	if s.isHelper {
		return cause{}
	}
	ran := b.ranBelow(s)
	if !slices.ContainsFunc(ran, func(below *step) bool { return below.stage() == s.stage() }) {
		return b.firstCause(ctx, s, ran)
	}
	for _, below := range ran {
		if found, _ := b.runOf(below.vertex); !found.isUnchanged {
			return cause{}
		}
	}
	found := b.firstCause(ctx, s, nil)
	if found.isUnchanged {
		found.text = ""
	}
	return found
}

// ranBelow returns the steps directly below s that have run. It looks through merges, which run no command.
func (b *Build) ranBelow(s *step) (ran []*step) {
	for _, base := range s.bases() {
		if base.kind == steplist.Merge {
			ran = append(ran, b.ranBelow(base)...)
		} else if _, hasRun := b.runOf(base.vertex); hasRun {
			ran = append(ran, base)
		}
	}
	return ran
}

// firstCause explains the first step of a stage that runs. ran has the steps of other stages that have run below it.
func (b *Build) firstCause(ctx context.Context, s *step, ran []*step) cause {
	imports, lists := b.imported()
	switch failure := b.tracked.MissOf(s.vertex.Digest()); {
	case s.vertex.Options().IgnoreCache:
		return cause{text: "caching is turned off for it, as by --no-cache"}
	case len(imports) > 0 && !slices.ContainsFunc(imports, func(i Import) bool { return !i.IsMissing }):
		return cause{text: whyNoList(imports)}
	case len(ran) > 0:
		return because("it builds on %s, which ran", stageName(ran[0].stage()))
	case failure != nil:
		return cause{text: whyUnusable(failure)}
	case len(lists) == 0:
		return cause{text: whyNoList(imports)}
	}
	closest := b.closestList(ctx, s, lists)
	found := newComparison(b, closest).cause(ctx, s)
	if len(imports) > 1 {
		found.text += " (compared with " + closest.cacheName + ")"
	}
	return found
}

func stageName(stage string) string {
	if stage == "" {
		return "an unnamed stage"
	}
	return fmt.Sprintf("the stage %.100q", stage)
}

// MountLacksWrites is the error of a hit that would leave a later step without what it may need in a cache mount.
type MountLacksWrites struct{ Mount fmt.Stringer }

func (e MountLacksWrites) Error() string {
	return fmt.Sprintf("no copy of cache mount %s has what was put into it, and a later step uses that mount", e.Mount)
}

// whyUnusable words the error with which BuildKit failed to load a hit.
func whyUnusable(failure error) string {
	if unmet, ok := errors.AsType[MountLacksWrites](failure); ok {
		return "the cache lists it, but " + unmet.Error()
	}
	ofLayer := layer.ErrorIn(failure)
	if ofLayer != nil && ofLayer.HTTPStatus == http.StatusNotFound {
		return fmt.Sprintf("the cache lists it, but its blob %.19s has gone", ofLayer.Blob)
	}
	return fmt.Sprintf("the cache lists it, but its layers cannot be used: %.300q", failure.Error())
}

func whyNoList(imports []Import) string {
	if len(imports) == 0 {
		return "cannot tell why: BuildKit has imported no cache"
	}
	var reasons []string
	var doubt string
	for _, imported := range imports {
		reason := "has no step list, which lazylayerd adds to zstd:chunked exports"
		switch {
		case imported.IsMissing:
			reason = "was not found"
		case imported.HasFailed:
			reason = "could not be imported"
		case len(imported.StepLists) > 0:
			reason = "has a damaged step list"
		}
		if !imported.IsMissing && !imported.HasFailed {
			doubt = "cannot tell why: "
		}
		reasons = append(reasons, imported.Name+" "+reason)
	}
	return doubt + strings.Join(reasons, "; ")
}
