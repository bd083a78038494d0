package images

// This file attributes a cache's layers to the steps that made them.

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// InspectedStep is a step whose result a cache holds.
type InspectedStep struct {
	// Job is the ID of an [InspectedJob].
	Job   steplist.Hash `json:"job,omitempty"`
	Stage string        `json:"stage"`
	// Platform is set in a build for several platforms.
	Platform string `json:"platform,omitempty"`
	// Number is the step's place in its stage. It is 0 for a step that comes from no instruction.
	Number int `json:"number"`
	// Text is the instruction's keyword, and for a RUN the program's name.
	Text string `json:"text"`
	// Line is where the instruction starts in its Dockerfile, if that is known.
	Line int `json:"line,omitempty"`
	// Size is the total size of the step's blobs that no earlier step has.
	Size int64 `json:"size"`
	// Layers has the numbers of the layers that the step adds, lowest first. Top is the one that its result ends in.
	Layers []int `json:"layers"`
	Top    int   `json:"top"`
}

// StageName includes the platform, if there is one.
func (s InspectedStep) StageName() string { return strings.TrimSpace(s.Platform + " " + s.Stage) }

// Name resembles the step's name in a build's progress.
func (s InspectedStep) Name() string {
	if s.Number == 0 {
		return cmp.Or(s.Text, "(a step without a name)")
	}
	name := fmt.Sprintf("[%s %d] %s", s.StageName(), s.Number, s.Text)
	if s.Line > 0 {
		name += fmt.Sprintf(" (line %d)", s.Line)
	}
	return name
}

// Sizes adds up a source's blobs. Each blob counts once.
type Sizes struct {
	// Layers covers the layers of steps and of images.
	Layers      int64 `json:"layers"`
	Originals   int64 `json:"originals"`
	CacheMounts int64 `json:"cacheMounts"`
	Total       int64 `json:"total"`
}

func sizesOf(layers []layer) (sizes Sizes) {
	counted := map[digest.Digest]bool{}
	for _, l := range layers {
		switch {
		case counted[l.Digest]:
			continue
		case chunked.IsOriginal(l.Descriptor):
			sizes.Originals += l.Size
		case manifests.IsOfCacheMount(l.Descriptor):
			sizes.CacheMounts += l.Size
		default:
			sizes.Layers += l.Size
		}
		counted[l.Digest], sizes.Total = true, sizes.Total+l.Size
	}
	return sizes
}

// isOfStep is false for originals and for the blobs of cache mounts.
func (l layer) isOfStep() bool {
	return !chunked.IsOriginal(l.Descriptor) && !manifests.IsOfCacheMount(l.Descriptor)
}

// stepsOf returns the steps of each job's last build, the latest first. A blob counts for the first step that has it.
func stepsOf(source contents) (steps []InspectedStep) {
	counted := map[digest.Digest]bool{}
	for i, build := range source.builds {
		if !sharedcache.IsLastOfJob(source.builds, i) {
			continue
		} else if list, err := steplist.Decode(build.StepList()); err == nil {
			steps = append(steps, stepsOfBuild(source, build, list, counted)...)
		}
	}
	return steps
}

// stepsOfBuild returns the steps by stage, and in order within each stage.
func stepsOfBuild(source contents, build sharedcache.Build, list *steplist.List, counted map[digest.Digest]bool) (steps []InspectedStep) {
	tops, own := map[steplist.Hash]int{}, build.Layers()
	for i, l := range slices.Backward(source.layers) {
		if own[i] == "" || !l.isOfStep() {
			continue
		}
		var diffIDs []digest.Digest
		for _, below := range chainUpTo(source.layers, i) {
			diffIDs = append(diffIDs, below.DiffID)
		}
		tops[steplist.HashOfChain(diffIDs)] = i
	}
	claimed, stageOrder := map[int]bool{}, map[string]int{}
	for _, listed := range list.Steps {
		top, isHeld := tops[listed.Layers]
		if !isHeld {
			continue
		}
		// The two halves of a COPY --link are one instruction.
		at := slices.IndexFunc(steps, func(s InspectedStep) bool {
			isSameInstruction := s.Stage == listed.Stage && s.Platform == listed.Target && s.Number == listed.Number
			return listed.Kind == steplist.Merge && isSameInstruction
		})
		if at < 0 {
			at, steps = len(steps), append(steps, InspectedStep{
				Stage: listed.Stage, Platform: listed.Target, Number: listed.Number, Text: listed.Outline, Line: listed.Line,
				Job: build.ID, Layers: []int{},
			})
		}
		var added []int
		for i := top; i != -1 && !claimed[i]; i = source.layers[i].Parent {
			claimed[i], added = true, append(added, i+1)
			if !counted[source.layers[i].Digest] {
				counted[source.layers[i].Digest], steps[at].Size = true, steps[at].Size+source.layers[i].Size
			}
		}
		slices.Reverse(added)
		steps[at].Top, steps[at].Layers = top+1, append(steps[at].Layers, added...)
		if _, ok := stageOrder[steps[at].StageName()]; !ok {
			stageOrder[steps[at].StageName()] = len(stageOrder)
		}
	}
	slices.SortStableFunc(steps, func(a, b InspectedStep) int {
		return cmp.Or(cmp.Compare(stageOrder[a.StageName()], stageOrder[b.StageName()]), cmp.Compare(a.Number, b.Number))
	})
	return steps
}

// nameOfLayer returns the name of the step that added a layer, or "".
func nameOfLayer(steps []InspectedStep, number int) string {
	if i := slices.IndexFunc(steps, func(s InspectedStep) bool { return slices.Contains(s.Layers, number) }); i >= 0 {
		return steps[i].Name()
	}
	return ""
}
