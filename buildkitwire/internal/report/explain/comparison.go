package explain

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/lazylayer/lazylayer/internal/steplist"
)

// comparison finds out how a step differs from one cache's step list.
type comparison struct {
	*storedList
	build *Build
	// lowest and differs are memos. Without them, stages that share stages would be visited many times.
	lowest  map[*step]*step
	differs map[*step]bool
}

func newComparison(b *Build, list *storedList) *comparison {
	return &comparison{list, b, map[*step]*step{}, map[*step]bool{}}
}

func (c *comparison) cause(ctx context.Context, s *step) cause {
	switch changed := c.lowestChanged(ctx, s); {
	case changed == nil:
	case changed == s || changed.kind == steplist.Image:
		return cause{text: c.changeOf(ctx, changed)}
	default: // a hit from another cache, or from this daemon's own
		return because("the earlier step %.200q differs from the cache's: %s", changed.name(), c.changeOf(ctx, changed))
	}
	twin := c.twinOf(s)
	if len(s.inputs) == 0 {
		const text = "BuildKit exports no result for a step without inputs, such as a first WORKDIR on scratch"
		return cause{text: text, isUnchanged: true}
	} else if twin.Layers == "" && !c.IsMax {
		return cause{text: "the cache was exported with mode=min, and lacks " + stageName(s.stage()), isUnchanged: true}
	}
	for i, in := range s.inputs {
		_, hasRun := c.build.runOf(in.from.vertex)
		switch {
		case in.IsBase || in.hasFiles() || in.from.isHelper:
		case twin.TextHash != s.described().TextHash: // the key covers neither the stage nor the directory that it copies from
			return cause{text: changedCommand(twin)}
		case in.from.kind == steplist.Image && c.twinOf(in.from) == nil:
			return because("the image that it %s from has changed: %s", in.verb(), versionsOf(in.from, c.inputOf(twin, i)))
		case in.from.kind == steplist.Download && c.twinOf(in.from) == nil:
			return cause{text: "the file that it downloads has changed"}
		case hasRun || len(c.build.ranBelow(in.from)) > 0:
			return because("it %s files from %s, which ran", in.verb(), stageName(in.from.stage()))
		case c.hasAnyChange(ctx, in.from):
			return because("it %s files from %s, which has changed", in.verb(), stageName(in.from.stage()))
		}
	}
	if twin.Layers == "" {
		return cause{text: "the build that exported the cache had this step, but stored no layer for it"}
	}
	return cause{text: "cannot tell why: the cache lists the same step, on the same base"}
}

// inputOf returns the stored step behind an input of a stored step. It returns the zero value if the list is forged.
func (c *comparison) inputOf(old *steplist.Step, position int) steplist.Step {
	if position >= len(old.Inputs) {
		return steplist.Step{}
	}
	return c.Steps[old.Inputs[position].Step]
}

// lowestChanged returns the lowest step at or below s that the list lacks, or whose files differ. It returns nil if none does.
func (c *comparison) lowestChanged(ctx context.Context, s *step) (changed *step) {
	if known, ok := c.lowest[s]; ok {
		return known
	}
	defer func() { c.lowest[s] = changed }()
	for _, base := range s.bases() {
		if changed := c.lowestChanged(ctx, base); changed != nil {
			return changed
		}
	}
	if twin := c.twinOf(s); twin == nil || c.changedInput(ctx, s, twin) != nil {
		return s
	}
	return nil
}

// hasAnyChange also looks into the stages and images that s and the steps below it copy from.
func (c *comparison) hasAnyChange(ctx context.Context, s *step) bool {
	if _, ok := c.differs[s]; !ok {
		c.differs[s] = c.lowestChanged(ctx, s) != nil ||
			slices.ContainsFunc(s.inputs, func(in *input) bool { return !in.hasFiles() && c.hasAnyChange(ctx, in.from) })
	}
	return c.differs[s]
}

// changedInput returns the first input from the context or from Git that differs from the twin's, or nil.
func (c *comparison) changedInput(ctx context.Context, s *step, twin *steplist.Step) *input {
	for i, in := range s.inputs[:min(len(s.inputs), len(twin.Inputs))] {
		if !in.hasFiles() {
			continue
		}
		if before, now := twin.Inputs[i].Content, in.content(ctx); before != "" && now != "" {
			if before != now {
				return in
			}
		} else if _, hasRun := c.build.runOf(s.vertex); hasRun && c.inputOf(twin, i).Key != in.from.described().Key {
			return in
		}
	}
	return nil
}

// changeOf words the difference that lowestChanged has found.
func (c *comparison) changeOf(ctx context.Context, s *step) string {
	twin := c.twinOf(s)
	switch {
	case twin == nil && s.kind == steplist.Image:
		return c.changedImage(s)
	case twin == nil && isExecuted(s.kind):
		return c.changedStep(s)
	case twin == nil && s.kind == steplist.Merge:
		return "the steps below it have been added, removed or reordered"
	case twin == nil:
		return "the source that it builds on has changed"
	case twin.TextHash != s.described().TextHash: // as when it copies from another directory
		return changedCommand(twin)
	}
	in := c.changedInput(ctx, s, twin)
	if in == nil { // a checksum that failed before has now succeeded
		return "cannot tell why"
	} else if in.content(ctx) == "" || twin.Inputs[in.position].Content == "" {
		return "its Git source has changed: " + versionsOf(in.from, c.inputOf(twin, in.position))
	}
	return in.changedFiles(ctx, twin.Inputs[in.position].Files)
}

func changedCommand(old *steplist.Step) string {
	if old.Outline == "" {
		return "its command has changed"
	}
	return "its command has changed; it was " + storedName(old)
}

func storedName(old *steplist.Step) string {
	if old.Line == 0 {
		return fmt.Sprintf("%q", old.Outline)
	}
	return fmt.Sprintf("%q on line %d", old.Outline, old.Line)
}

func versionsOf(s *step, old steplist.Step) string {
	return fmt.Sprintf("it is now %.12q, and was %.12q", s.described().Version, old.Version)
}

// changedStep explains a RUN or a file operation whose base the list has.
func (c *comparison) changedStep(s *step) string {
	now := s.described()
	isInStage := func(old steplist.Step) bool { return isExecuted(old.Kind) && old.Stage == now.Stage && old.Number > 0 }
	// The steps of one stage are told from those of another by their stage's name, unless that name is new.
	isNewStage := !slices.ContainsFunc(c.Steps, isInStage)
	old := c.mostSimilarOf(s, func(old steplist.Step) bool {
		isComparable := isInStage(old) || isNewStage && old.TextHash == now.TextHash || now.TextHash == ""
		return isExecuted(old.Kind) && c.hasSameBase(old, s) && isComparable
	})
	hasSameText := func(old steplist.Step) bool { return isInStage(old) && old.TextHash == now.TextHash }
	switch {
	case old != nil && now.TextHash == "":
		return "its definition has changed; cannot tell how, because it comes from no Dockerfile"
	case old != nil && old.TextHash == now.TextHash:
		return c.changedSettings(s, old)
	case old != nil && slices.ContainsFunc(c.Steps, hasSameText) && old.Outline != "":
		return fmt.Sprintf("the step %s no longer comes before it", storedName(old))
	case slices.ContainsFunc(c.Steps, hasSameText):
		return "the steps before it have been removed or reordered, or its stage has another base"
	case old != nil && !s.origin.file.has(old.TextHash):
		return changedCommand(old)
	case isNewStage && now.Stage != "":
		return "the build that exported the cache did not have " + stageName(now.Stage)
	default:
		return "the build that exported the cache did not have this step"
	}
}

// changedImage explains a base image that the list lacks.
func (c *comparison) changedImage(s *step) string {
	now := s.described()
	old := c.mostSimilarOf(s, func(old steplist.Step) bool {
		return old.Kind == steplist.Image && (old.TextHash == now.TextHash || old.Number > 0 && old.Stage == now.Stage)
	})
	switch {
	case now.TextHash == "": // as for an image from --build-context
		return "its base image is not in the cache; cannot tell whether the image has moved, or another one was chosen"
	case old == nil:
		return "the build that exported the cache did not have this base image"
	case old.TextHash != now.TextHash:
		return "its FROM line has changed"
	case old.Platform != now.Platform:
		return otherPlatform(old)
	}
	_, name, _ := strings.Cut(definitionOf(s.vertex).GetSource().GetIdentifier(), "://")
	name, _, _ = strings.Cut(name, "@")
	certain, possible := c.changedVariables(s, old)
	if len(certain) > 0 {
		return saying(certain, "changed")[0] + ", and with it the base image"
	} else if len(possible) > 0 {
		return fmt.Sprintf("the base image has changed; cannot tell whether %.200q has moved, or %s has changed",
			name, listOf(possible, "or"))
	}
	return fmt.Sprintf("the base image %.200q has moved: %s", name, versionsOf(s, *old))
}

func otherPlatform(old *steplist.Step) string {
	return fmt.Sprintf("the cache has it for another platform, %.50q", old.Platform)
}
