package sequences

// This file decides whether a hit that stock lacks has one of the causes in docs/reliability.md, and which lines such a
// hit can change. All other lines are still compared.

import (
	"maps"
	"slices"
	"strings"
)

// excuses is what the earlier actions of a sequence allow. Steps are identified by their labels.
type excuses struct {
	// converted has the steps that are spared by an imported layer that we downloaded to convert it, and stock did not.
	converted map[string]bool
	// mounted has the steps on an imported base that we mounted, where stock reused its snapshot of the base image's own blobs.
	mounted map[string]bool
	// listed has, for each image, the steps that are spared by a result that only our inline cache lists.
	listed map[cache][]string
	// imported has those steps, once a build has imported the image.
	imported map[string]bool
	// spared has the steps that have been extra hits. The daemons and their caches hold different results for them.
	spared map[string]bool
	// borrowed has those steps and the steps below them. A hit brings its cache's blobs for its whole chain.
	borrowed map[string]bool
	// mounts has the stages whose cache mount a step has written to on only one of the daemons.
	mounts map[string]bool
}

func newExcuses() excuses {
	set := func() map[string]bool { return map[string]bool{} }
	return excuses{
		converted: set(), mounted: set(), listed: map[cache][]string{}, imported: set(), spared: set(), borrowed: set(), mounts: set(),
	}
}

// causeOfHit returns "" for a hit that nothing explains.
func (e excuses) causeOfHit(step string) string {
	switch {
	case e.converted[step]:
		return "we downloaded a layer to convert it"
	case e.mounted[step]:
		return "we mounted an imported base whose blobs stock did not download"
	case e.imported[step]:
		return "our inline cache listed more steps"
	case e.spared[step]:
		return "it has been an extra hit before"
	}
	return ""
}

// learnFrom adds the excuses that an action gives to later ones, and drops those whose cause it removes.
func (e excuses) learnFrom(a action, want, got outcome, hasImportedZstdBase bool) {
	switch a.kind {
	case freshState, pruneAll:
		clear(e.converted)
		clear(e.mounted)
		clear(e.mounts)
	case pruneCacheMounts:
		clear(e.mounts)
	}
	if slices.ContainsFunc(a.builds, request.mayConvertImports) {
		for content, blobs := range got.stored {
			step := a.source.steps[blobs[0].step()]
			if _, stockHasIt := want.stored[content]; step != nil && !stockHasIt && !slices.Contains(got.ran(), step.label) {
				addAll(e.converted, step.needs())
			}
		}
	}
	for i, r := range a.builds {
		if hasImportedZstdBase && len(r.imports) > 0 && got.builds[i].mountedLazily && want.hasBaseOnlyAsGzip() {
			e.noteMounted(a, r, got.ran())
		}
		for _, line := range without(got.builds[i].inlineCache, want.builds[i].inlineCache) {
			top := a.source.steps[got.builds[i].layerSteps[layerIn(line)]]
			e.listed[r.export.cache] = append(e.listed[r.export.cache], top.needs()...)
		}
	}
}

func (o outcome) hasBaseOnlyAsGzip() bool {
	for _, blobs := range o.stored {
		if len(blobs) == 1 && blobs[0].format == gzipped && blobs[0].step() == "" {
			return true
		}
	}
	return false
}

// noteMounted excuses the steps on the gzip base image that were hits in a build, or that lie on top of one.
func (e excuses) noteMounted(a action, r request, ran []string) {
	needed := a.source.steps[r.target].needs()
	for _, step := range a.source.steps {
		for below := step; below != nil && slices.Contains(needed, step.label); below = below.inputs[0] {
			if below.isOnGzipBase && !slices.Contains(ran, below.label) {
				addAll(e.mounted, step.needs())
			}
		}
	}
}

// mayConvertImports reports whether the build imports layers, and writes layers with an index, which stock never does.
func (r request) mayConvertImports() bool {
	isUpgraded := *onGitHub && r.export != nil && r.export.kind == registryCache
	return len(r.imports) > 0 && (r.output.compression == chunked || r.export != nil && r.export.compression == chunked || isUpgraded)
}

func (e excuses) noteImports(a action) {
	for _, r := range a.builds {
		for _, c := range r.imports {
			addAll(e.imported, e.listed[c])
		}
	}
}

// noteRuns takes the steps that ran only on stock, and those that ran only on our side.
func (e excuses) noteRuns(a action, onlyStock, onlyOurs []string) {
	for step := range maps.Values(a.source.steps) {
		if step == nil {
			continue
		}
		if slices.Contains(onlyStock, step.label) {
			e.spared[step.label] = true
			addAll(e.borrowed, step.needs())
		}
		if step.hasCacheMount && slices.Contains(slices.Concat(onlyStock, onlyOurs), step.label) {
			e.mounts[step.stage] = true
		}
	}
}

// coverSight reports whether a line of what a step saw comes from a step that ran on only one daemon, or is about a
// cache mount that such a step wrote to.
func (e excuses) coverSight(a action, line string, want, got outcome) bool {
	name, what, _ := strings.Cut(line, " ")
	step := a.source.steps[name]
	ranOnBoth := slices.Contains(want.ran(), step.label) && slices.Contains(got.ran(), step.label)
	return !ranOnBoth || e.mounts[step.stage] && strings.HasPrefix(what, "in its cache mount")
}

// coverLayer reports whether a layer is in the chain of an extra hit. We ship the imported blob for such a layer, which
// can have another compression than stock's. The layer's files are still compared.
func (e excuses) coverLayer(a action, image contents, position int) bool {
	for _, name := range image.layerSteps[min(position, len(image.layerSteps)):] {
		if step := a.source.steps[name]; step != nil { // a base image's layer goes with the first step above it
			return e.borrowed[step.label]
		}
	}
	return false
}

// borrowedBy counts the steps of a build that are in the chain of an extra hit, or that such a hit has spared.
func (e excuses) borrowedBy(a action, r request) int {
	return len(slices.DeleteFunc(a.source.steps[r.target].needs(), func(label string) bool { return !e.borrowed[label] }))
}

func addAll(set map[string]bool, labels []string) {
	for _, label := range labels {
		set[label] = true
	}
}
