package sequences

// Comparing two recordings of one sequence.

import (
	"fmt"
	"slices"
	"strings"
)

// aspect is a kind of difference.
type aspect string

const (
	failure     aspect = "an action failed"
	stepsRun    aspect = "steps that ran"
	stepsSaw    aspect = "what steps saw"
	outputFiles aspect = "the output's files"
	imageLayers aspect = "the image's layers"
	inlineHits  aspect = "the inline cache"
	provenance  aspect = "layers in provenance"
)

type difference struct {
	aspect aspect
	// build counts within an action, for the aspects of an output.
	build               int
	onlyStock, onlyOurs []string
}

func (d difference) String() string {
	text := string(d.aspect)
	if d.build > 0 {
		text += fmt.Sprintf(", in build %d of those at once", d.build+1)
	}
	text += ":\n"
	for _, line := range d.onlyStock {
		text += "  only stock: " + line + "\n"
	}
	for _, line := range d.onlyOurs {
		text += "  only ours:  " + line + "\n"
	}
	return text
}

// verdict is about a whole sequence.
type verdict struct {
	// differences are those of the first action that has any, and last is that action.
	differences []difference
	last        int
	// extraHits are steps that we took from a cache while stock ran them, which the promise allows.
	extraHits []string
	// hasExtraInlineResults is allowed too. Stock drops a step whose blob has another compression than the image.
	hasExtraInlineResults bool
	// shippedOriginal is allowed once stockKeepsZstd is set. We then ship the blob that a layer had at first.
	stockKeepsZstd, shippedOriginal bool
	// stockErr ended the comparison early.
	stockErr error
	// compared counts stock's lines, by aspect.
	compared map[aspect]int
}

func compare(s sequence, stock, ours recording) (v verdict) {
	v.compared = map[aspect]int{}
	for i := range min(len(stock.outcomes), len(ours.outcomes)) {
		want, got := stock.outcomes[i], ours.outcomes[i]
		v.last, v.stockKeepsZstd = i, s.importsForcedZstdBy(i)
		if v.stockErr = want.err; want.err != nil {
			return v
		}
		if got.err != nil {
			v.differences = []difference{{aspect: failure, onlyOurs: []string{got.err.Error()}}}
			return v
		}
		v.compareBuilds(s, want, got)
		if len(v.differences) > 0 {
			return v
		}
	}
	return v
}

// compareBuilds compares only files once we have had an extra hit. From then on the two sides hold
// other records, blobs and cache mounts, and only the files do not depend on those.
func (v *verdict) compareBuilds(s sequence, want, got outcome) {
	note := func(a aspect, build int, want, got []string) {
		v.compared[a] += len(want)
		if d := (difference{a, build, without(want, got), without(got, want)}); len(d.onlyStock)+len(d.onlyOurs) > 0 {
			v.differences = append(v.differences, d)
		}
	}
	for i := range want.builds {
		note(outputFiles, i, want.builds[i].files, got.builds[i].files)
	}
	if len(v.extraHits) > 0 {
		return
	}
	v.compared[stepsRun] += len(want.ran())
	if len(without(got.ran(), want.ran())) > 0 {
		note(stepsRun, 0, want.ran(), got.ran())
		return
	}
	for _, step := range without(want.ran(), got.ran()) {
		v.extraHits = append(v.extraHits, fmt.Sprintf("%s in action %d", step, v.last))
	}
	if len(v.extraHits) > 0 {
		return
	}
	note(stepsSaw, 0, want.saw(), got.saw())
	for i := range want.builds {
		note(imageLayers, i, want.builds[i].layers, v.withStocksZstd(want.builds[i].layers, got.builds[i].layers))
		extra := without(got.builds[i].inlineCache, want.builds[i].inlineCache)
		v.hasExtraInlineResults = v.hasExtraInlineResults || len(extra) > 0
		note(inlineHits, i, want.builds[i].inlineCache, without(got.builds[i].inlineCache, extra))
		// Provenance names the blobs from before a forced conversion, and only we have to convert plain zstd.
		convertsZstd := s.actions[v.last].builds[i].output.compression == chunked && s.anyBuildBy(v.last, request.makesPlainZstd)
		if !v.stockKeepsZstd && !convertsZstd {
			named := got.builds[i].provenance
			// A hit on that image names those steps' layers too. So can one on an upgraded cache that was made from a zstd one.
			if v.hasExtraInlineResults || *onGitHub && s.anyBuildBy(v.last, request.importsLocal) {
				named = likeStocks(want.builds[i].provenance, named, s.anyBuildBy(v.last, request.importsInline))
			}
			note(provenance, i, want.builds[i].provenance, named)
		}
	}
}

// likeStocks returns those of stock's lines of provenance that we have too. Once an inline cache has given us a
// second result for a step, BuildKit may name the blobs of either, and only their number can be compared.
func likeStocks(want, got []string, mayHaveTwoResults bool) []string {
	return slices.DeleteFunc(slices.Clone(want), func(line string) bool {
		return !slices.ContainsFunc(got, func(ours string) bool {
			a, b := strings.Fields(line), strings.Fields(ours)
			return ours == line || mayHaveTwoResults && a[0] == b[0] && len(a) == len(b)
		})
	})
}

// withStocksZstd takes stock's line where that comes from its zstd blob, and ours is an original.
func (v *verdict) withStocksZstd(want, got []string) []string {
	got = slices.Clone(got)
	for i := range min(len(want), len(got)) {
		isConvertedBack := strings.HasPrefix(got[i], want[i]+" blob ")
		if v.stockKeepsZstd && got[i] != want[i] && (strings.HasSuffix(want[i], "holding zstd") || isConvertedBack) {
			got[i], v.shippedOriginal = want[i], true
		}
	}
	return got
}

// anyBuildBy looks at the builds of all actions up to last.
func (s sequence) anyBuildBy(last int, matches func(request) bool) bool {
	return slices.ContainsFunc(s.actions[:last+1], func(a action) bool { return slices.ContainsFunc(a.builds, matches) })
}

func (r request) makesPlainZstd() bool {
	return r.output.compression == plainZstd || r.export != nil && r.export.compression == plainZstd
}

func (r request) importsInline() bool {
	return slices.ContainsFunc(r.imports, func(c cache) bool { return c.kind == inlineCache })
}

func (r request) importsLocal() bool {
	return slices.ContainsFunc(r.imports, func(c cache) bool { return c.kind == localCache })
}

// importsForcedZstdBy reports whether an action up to last has imported blobs that an output forced to zstd: from
// that image's inline cache, or from a cache that the same daemon exported afterwards. Stock goes on shipping those.
func (s sequence) importsForcedZstdBy(last int) bool {
	var carriers []cache
	var daemonHasThem bool
	for _, a := range s.actions[:last+1] {
		daemonHasThem = daemonHasThem && a.kind != freshState && a.kind != pruneAll
		for _, r := range a.builds {
			if slices.ContainsFunc(r.imports, func(c cache) bool { return slices.Contains(carriers, c) }) {
				return true
			}
			isForced := r.output.forced && (r.output.compression == chunked || r.output.compression == plainZstd)
			daemonHasThem = daemonHasThem || isForced
			if e := r.export; e != nil && (isForced || e.kind != inlineCache && daemonHasThem) {
				carriers = append(carriers, e.cache)
			}
		}
	}
	return false
}

// ran is the union over builds at once, each of which reports the steps that it shares.
func (o outcome) ran() []string {
	steps := slices.Clone(o.copied)
	for _, b := range o.builds {
		steps = append(steps, b.ran...)
	}
	return without(steps, nil)
}

func (o outcome) saw() (lines []string) {
	for _, b := range o.builds {
		lines = append(lines, b.saw...)
	}
	return lines
}

// without is the difference of two sets, sorted.
func without(lines, others []string) []string {
	rest := slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) })
	slices.Sort(rest)
	return slices.Compact(rest)
}

// report has all that is needed to understand a verdict.
func (v verdict) report(s sequence, stock, ours recording) string {
	var text strings.Builder
	text.WriteString(s.describe(v.last) + "\nSteps that ran:\n")
	for i, a := range s.actions[:v.last+1] {
		if a.kind == build {
			fmt.Fprintf(&text, "  %2d. stock %q, ours %q\n", i, stock.outcomes[i].ran(), ours.outcomes[i].ran())
		}
	}
	for _, d := range v.differences {
		fmt.Fprintf(&text, "\nAction %d differs in %s", v.last, d)
	}
	text.WriteString("\nOur warnings and errors, over the whole sequence:\n")
	for line := range strings.Lines(ours.log) {
		if !strings.Contains(line, "level=info") && !isRoutineWarning(line) {
			text.WriteString("  " + line)
		}
	}
	return text.String()
}

// isRoutineWarning knows those that stock prints too, when all is well.
func isRoutineWarning(line string) bool {
	routine := []string{
		"using host network", "only the default worker", "containerd worker", "CDI", "fsverity", "[rootlesskit", "got SIGTERM",
		"children may not be fetched", "failed to update distribution source", "mismatching manifest and config",
	}
	return slices.ContainsFunc(routine, func(text string) bool { return strings.Contains(line, text) })
}
