package sequences

// This file compares two recordings of one sequence.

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
	extraHit    aspect = "a hit with no documented cause"
	stepsSaw    aspect = "what steps saw"
	outputFiles aspect = "the output's files"
	imageLayers aspect = "the image's layers"
	inlineHits  aspect = "the inline cache"
	provenance  aspect = "layers in provenance"
)

type difference struct {
	aspect aspect
	// build is the index of the build within its action. It is set only for differences in an output.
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

// verdict is the result of comparing a whole sequence.
type verdict struct {
	// differences belong to the first action that has any, and last is the index of that action.
	differences []difference
	last        int
	// extraHits are steps that were cache hits for us while stock ran them, each with its documented cause.
	extraHits []string
	excuses   excuses
	// hasExtraInlineResults is set if our inline cache lists more steps than stock's. This is allowed too, because
	// stock drops a step whose blob has a different compression from the image.
	hasExtraInlineResults bool
	// stockKeepsZstd is set once a build has imported blobs that were forced to zstd, which stock keeps shipping.
	// shippedOriginal is set if we shipped a layer's first blob instead, which is allowed from then on.
	stockKeepsZstd, shippedOriginal bool
	// namedShipped is set if our provenance named an image's blob where stock's named the one before a forced conversion.
	namedShipped bool
	// stockErr is the error of an action that failed on stock, which ends the comparison early.
	stockErr error
	// compared counts stock's lines by aspect, and excused those that could not be compared because of an extra hit.
	compared, excused map[aspect]int
}

func compare(s sequence, stock, ours recording) (v verdict) {
	v.compared, v.excused, v.excuses = map[aspect]int{}, map[aspect]int{}, newExcuses()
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
		v.excuses.learnFrom(s.actions[i], want, got, v.stockKeepsZstd)
	}
	return v
}

// note compares two sets of lines.
func (v *verdict) note(a aspect, build int, want, got []string) {
	v.compared[a] += len(want)
	if d := (difference{a, build, without(want, got), without(got, want)}); len(d.onlyStock)+len(d.onlyOurs) > 0 {
		v.differences = append(v.differences, d)
	}
}

// noteExcept is like note, but leaves out the lines that an extra hit has excused.
func (v *verdict) noteExcept(a aspect, build int, want, got []string, isExcused func(line string) bool) {
	kept := slices.DeleteFunc(slices.Clone(want), isExcused)
	v.excused[a] += len(want) - len(kept)
	v.note(a, build, kept, slices.DeleteFunc(slices.Clone(got), isExcused))
}

// compareBuilds compares the builds of one action.
func (v *verdict) compareBuilds(s sequence, want, got outcome) {
	a := s.actions[v.last]
	for i := range want.builds {
		v.note(outputFiles, i, want.builds[i].files, got.builds[i].files)
	}
	if !v.compareSteps(a, want.ran(), got.ran()) {
		return
	}
	v.noteExcept(stepsSaw, 0, want.saw(), got.saw(), func(line string) bool { return v.excuses.coverSight(a, line, want, got) })
	for i := range want.builds {
		v.compareImages(s, i, want.builds[i].contents, got.builds[i].contents)
	}
}

// compareSteps reports whether the same steps ran on both daemons, but for those that have an excuse.
func (v *verdict) compareSteps(a action, want, got []string) bool {
	v.excuses.noteImports(a)
	onlyStock, onlyOurs := without(want, got), without(got, want)
	v.compared[stepsRun] += len(want) - len(onlyStock)
	v.excused[stepsRun] += len(onlyStock) + len(onlyOurs)
	var unexplained []string
	for _, step := range onlyStock {
		if cause := v.excuses.causeOfHit(step); cause == "" {
			unexplained = append(unexplained, step)
		} else {
			v.extraHits = append(v.extraHits, fmt.Sprintf("%s in action %d, because %s", step, v.last, cause))
		}
	}
	// An extra hit on a later step spares us the earlier ones, but does not give us their results. Stock has those now.
	extraRuns := slices.DeleteFunc(slices.Clone(onlyOurs), func(step string) bool { return v.excuses.spared[step] })
	if len(extraRuns) > 0 {
		v.differences = append(v.differences, difference{aspect: stepsRun, onlyStock: unexplained, onlyOurs: extraRuns})
	} else if len(unexplained) > 0 {
		v.differences = append(v.differences, difference{aspect: extraHit, onlyStock: unexplained})
	}
	v.excuses.noteRuns(a, onlyStock, onlyOurs)
	return len(extraRuns)+len(unexplained) == 0
}

func (v *verdict) compareImages(s sequence, build int, want, got contents) {
	a := s.actions[v.last]
	isBorrowed := func(line string) bool { return v.excuses.coverLayer(a, want, layerIn(line)) }
	v.noteExcept(imageLayers, build, want.layers, v.withStocksZstd(want.layers, got.layers), isBorrowed)
	extra := without(got.inlineCache, want.inlineCache)
	v.hasExtraInlineResults = v.hasExtraInlineResults || len(extra) > 0
	// BuildKit leaves a step out of an inline cache if its blob has another compression than the image.
	v.noteExcept(inlineHits, build, want.inlineCache, without(got.inlineCache, extra), isBorrowed)
	// Provenance names the blobs from before a forced conversion, and only our side has to convert plain zstd. So
	// skip the comparison after such a conversion.
	convertsZstd := a.builds[build].output.compression == chunked && s.anyBuildBy(v.last, request.makesPlainZstd)
	if v.stockKeepsZstd || convertsZstd {
		return
	}
	named := got.provenance
	if a.builds[build].output.forced {
		named = v.withStocksUnshippedBlobs(want.provenance, named)
	}
	// Our provenance can name extra layers in two cases: after a hit on an image whose inline cache has extra
	// steps, and after a hit on an upgraded cache that was made from a zstd cache.
	if v.hasExtraInlineResults || *onGitHub && s.anyBuildBy(v.last, request.importsLocal) {
		named = likeStocks(want.provenance, named, s.anyBuildBy(v.last, request.importsInline))
	}
	// Provenance lists only the steps that have blobs. A hit has them, and a step that has just run may not.
	if extra := without(named, want.provenance); len(extra) <= v.excuses.borrowedBy(a, a.builds[build]) {
		named = without(named, extra)
		v.excused[provenance] += len(extra)
	}
	v.note(provenance, build, want.provenance, named)
}

// withStocksUnshippedBlobs returns our provenance lines, but substitutes stock's line wherever that differs only by naming
// blobs from before a forced conversion. We name the image's own if those blobs are only in another repository.
func (v *verdict) withStocksUnshippedBlobs(want, got []string) []string {
	got = slices.Clone(got)
	isSameOrUnshipped := func(stocks, ours string) bool { return stocks == ours || stocks == "(other)" }
	for i, ours := range got {
		isLike := func(line string) bool {
			return slices.EqualFunc(strings.Fields(line), strings.Fields(ours), isSameOrUnshipped)
		}
		if j := slices.IndexFunc(want, isLike); j >= 0 && !slices.Contains(want, ours) {
			got[i], v.namedShipped = want[j], true
		}
	}
	return got
}

// likeStocks returns stock's provenance lines that we have too. If an inline cache has given us a second result for a
// step, BuildKit may name the blobs of either result, so only the number of blobs is compared.
func likeStocks(want, got []string, mayHaveTwoResults bool) []string {
	return slices.DeleteFunc(slices.Clone(want), func(line string) bool {
		return !slices.ContainsFunc(got, func(ours string) bool {
			a, b := strings.Fields(line), strings.Fields(ours)
			return ours == line || mayHaveTwoResults && a[0] == b[0] && len(a) == len(b)
		})
	})
}

// withStocksZstd returns our layer lines, but substitutes stock's line wherever stock shipped a layer from its forced
// zstd blob and we shipped the original blob.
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

// anyBuildBy reports whether any build matches, in the actions up to and including last.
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

// importsForcedZstdBy reports whether an action up to last has imported blobs that an output forced to zstd. Such
// blobs come from that image's inline cache, or from a cache that the same daemon exported afterwards. Stock keeps
// shipping them.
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

// ran returns the steps that ran in any of the concurrent builds. It removes duplicates, because each build reports
// the steps that it shares with others.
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

// report formats a verdict, with everything needed to understand it.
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

// isRoutineWarning reports whether a log line is a harmless warning that stock prints too.
func isRoutineWarning(line string) bool {
	routine := []string{
		"using host network", "only the default worker", "containerd worker", "CDI", "fsverity", "[rootlesskit", "got SIGTERM",
		"children may not be fetched", "failed to update distribution source", "mismatching manifest and config",
	}
	return slices.ContainsFunc(routine, func(text string) bool { return strings.Contains(line, text) })
}
