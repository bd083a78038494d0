package exporter

// For each key, BuildKit also exports every other way to it that the imports know, without results. A COPY --from whose
// files stay the same thus gains the keys of each commit's stage, for ever. A cache that merges has those in the builds that
// made them, and they must go with those builds.

import (
	"slices"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// dropStaleKeys keeps of those ways only the links between the build's own steps, and those from keys of content.
func (p *plan) dropStaleKeys() {
	var keys compat.EqualKeys
	numbers, isLinked := map[int]int{}, map[int]bool{} // by position
	for _, takesBacklinks := range []bool{false, true} {
		for i, r := range p.records {
			if r.isBacklink != takesBacklinks {
				continue
			}
			inputs := make([][]compat.KeyLink, len(r.inputs))
			for j, links := range r.inputs {
				r.inputs[j] = slices.DeleteFunc(links, func(l link) bool { _, isKept := numbers[l.record]; return !isKept })
				for _, l := range r.inputs[j] {
					inputs[j] = append(inputs[j], compat.KeyLink{From: numbers[l.record], Selector: l.selector})
				}
			}
			if _, isOwn := keys.Find(r.key, inputs); isOwn || !r.isBacklink || len(inputs) == 0 {
				numbers[i] = keys.Add(r.key, inputs)
				for _, l := range slices.Concat(r.inputs...) {
					isLinked[l.record] = true
				}
			}
		}
	}
	for i, r := range p.records {
		_, isKept := numbers[i]
		p.records[i].isDropped = !isKept || r.isBacklink && len(r.inputs) == 0 && !isLinked[i]
	}
}
