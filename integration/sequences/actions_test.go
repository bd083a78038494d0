package sequences

// This file generates a series of actions from a seed.

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
)

type actionKind string

const (
	edit             actionKind = "edit"
	build            actionKind = "build"
	pruneAll         actionKind = "prune everything"
	pruneCacheMounts actionKind = "prune cache mounts"
	restart          actionKind = "restart on the same state"
	freshState       actionKind = "restart on an empty state"
	idle             actionKind = "idle until background work is done"
)

type action struct {
	kind actionKind
	// change describes an edit, or says which job a build belongs to.
	change string
	// builds run concurrently, all on the same source.
	builds []request
	source source
}

type compression string

const (
	unspecified  compression = ""
	uncompressed compression = "uncompressed"
	gzipped      compression = "gzip"
	plainZstd    compression = "zstd"
	// chunked is replaced by plain zstd when the sequence runs on stock.
	chunked compression = "zstd:chunked"
)

type cacheType string

const (
	registryCache cacheType = "registry"
	localCache    cacheType = "local"
	inlineCache   cacheType = "inline"
)

// cache is a place to export to and import from. An inline cache is named after its image.
type cache struct {
	kind cacheType
	name string
}

type export struct {
	cache
	mode        string
	compression compression
	withMounts  bool
	// merges leaves our defaults on. Otherwise only a build that succeeds exports, and it replaces the cache, as in stock.
	merges bool
}

type outputType string

const (
	noOutput    outputType = ""
	tarOutput   outputType = "tar"
	localOutput outputType = "local"
	imageOutput outputType = "image"
	ociOutput   outputType = "oci"
)

type output struct {
	kind        outputType
	name        string
	compression compression
	forced      bool
	provenance  bool
}

func (o output) isImage() bool { return o.kind == imageOutput || o.kind == ociOutput }

// request is one build.
type request struct {
	target string
	// flavor is the value of the build argument FLAVOR.
	flavor  string
	imports []cache
	export  *export
	output  output
}

func (a action) String() string {
	switch {
	case a.kind == edit:
		return "edit: " + a.change
	case a.kind != build:
		return string(a.kind)
	case len(a.builds) == 1:
		return a.change + a.builds[0].String()
	}
	text := "at once:"
	for _, r := range a.builds {
		text += "\n      " + r.String()
	}
	return text
}

func (r request) String() string {
	text := "build " + r.target
	if r.flavor != "" {
		text += " with FLAVOR=" + r.flavor
	}
	for _, c := range r.imports {
		text += fmt.Sprintf("; import %s %s", c.kind, c.name)
	}
	if e := r.export; e != nil {
		text += strings.TrimRight(fmt.Sprintf("; export %s %s %s %s", e.kind, e.name, e.mode, e.compression), " ")
	}
	if o := r.output; o.kind != noOutput {
		text += strings.TrimRight(fmt.Sprintf("; output %s %s %s", o.kind, o.name, o.compression), " ")
		if o.forced {
			text += " forced"
		}
		if o.provenance {
			text += " with provenance mode=max"
		}
	}
	return text
}

type sequence struct {
	seed    uint64
	first   source
	actions []action
	// test is the name of the test that runs this sequence.
	test string
}

// planner generates actions, and remembers what the earlier actions have created.
type planner struct {
	dice
	project *project
	actions []action
	// exported lists the exported caches, the most recent last.
	exported []cache
	names    int
}

func newSequence(seed uint64) sequence {
	d := dice{rand.New(rand.NewPCG(seed, 0))}
	p := &planner{dice: d, project: newProject(d, false)}
	first := p.project.source()

	// Layers are lazy only when a builder that lacks them imports a cache, so every sequence starts with that case.
	filling := p.newRequest(nil)
	for filling.export == nil {
		filling = p.newRequest(nil)
	}
	filling.target = p.project.stages[len(p.project.stages)-1].name
	p.addBuilds(filling)
	p.add(oneOf(d, freshState, freshState, pruneAll))
	p.addEdits(75)
	if seed%3 == 0 && len(p.project.stages) > 1 { // random edits rarely meet all the conditions of a bulk copy
		p.actions = append(p.actions, action{kind: edit, change: p.project.addLargeCopy()})
	}
	p.addBuilds(p.newRequest(p.pickImports(100)))

	mayIdle := d.percent(40)
	for range 2 + d.IntN(3) {
		importChance := 45
		switch {
		case mayIdle && d.percent(50):
			p.add(idle)
		case d.percent(15):
			p.add(oneOf(d, freshState, freshState, pruneAll))
			importChance = 90
		}
		if d.percent(18) {
			p.add(oneOf(d, restart, restart, restart, pruneCacheMounts))
		}
		p.addEdits(55)
		if imports := p.pickImports(importChance); d.percent(15) {
			p.addBuilds(p.concurrentRequests(imports)...)
		} else {
			p.addBuilds(p.newRequest(imports))
		}
	}
	return sequence{seed, first, p.actions, "TestSequences"}
}

func (p *planner) add(kind actionKind) { p.actions = append(p.actions, action{kind: kind}) }

func (p *planner) addEdits(chance int) {
	for ; p.percent(chance); chance /= 3 {
		p.actions = append(p.actions, action{kind: edit, change: p.project.edit()})
	}
}

func (p *planner) addBuilds(requests ...request) {
	p.actions = append(p.actions, action{kind: build, builds: requests, source: p.project.source()})
	for _, r := range requests {
		if r.export != nil {
			p.exported = append(slices.DeleteFunc(p.exported, func(c cache) bool { return c == r.export.cache }), r.export.cache)
		}
	}
}

func (p *planner) newName(prefix string) string {
	p.names++
	return fmt.Sprint(prefix, p.names)
}

func (p *planner) pickImports(chance int) []cache {
	switch {
	case !p.percent(chance):
		return nil
	case p.percent(70):
		return []cache{p.exported[len(p.exported)-1]}
	default:
		return []cache{oneOf(p.dice, p.exported...)}
	}
}

func (p *planner) newRequest(imports []cache) request {
	r := request{target: p.project.target(), imports: imports}
	r.output = p.newOutput(oneOf(p.dice, noOutput, noOutput, tarOutput, tarOutput, localOutput, imageOutput, imageOutput, imageOutput, ociOutput))
	switch {
	case r.output.kind == imageOutput && p.percent(45):
		r.export = &export{cache: cache{inlineCache, r.output.name}}
	case p.percent(50):
		r.export = p.newExport()
		// A pipeline usually replaces the cache that it imports.
		if len(imports) > 0 && imports[0].kind != inlineCache && p.percent(60) {
			r.export.cache = imports[0]
		}
	}
	return r
}

func (p *planner) newExport() *export {
	return &export{
		cache:       cache{oneOf(p.dice, registryCache, registryCache, registryCache, localCache), p.newName("cache")},
		mode:        oneOf(p.dice, "max", "max", "max", "min"),
		compression: oneOf(p.dice, chunked, chunked, chunked, chunked, chunked, chunked, gzipped, plainZstd),
	}
}

func (p *planner) newOutput(kind outputType) output {
	o := output{kind: kind}
	if o.isImage() {
		o.name, o.provenance = p.newName("image"), p.percent(30)
		if p.percent(40) {
			o.compression = oneOf(p.dice, chunked, chunked, chunked, gzipped, plainZstd, uncompressed)
			o.forced = o.compression == chunked || p.percent(60)
		}
	}
	return o
}

// concurrentRequests returns builds to run concurrently. It avoids anything that would make stock's results depend on
// which build runs first. All builds import the same caches and use the same compression, because a layer keeps the
// first blob that is made for it. Exports use mode=max, because mode=min also includes any blobs that another build
// has made by then.
func (p *planner) concurrentRequests(imports []cache) []request {
	requests := make([]request, 2+p.IntN(2))
	pushes, shared := p.percent(35), p.newExport()
	for i := range requests {
		r := request{target: oneOf(p.dice, p.project.stages...).name, imports: imports, output: p.newOutput(oneOf(p.dice, noOutput, tarOutput, tarOutput))}
		switch {
		case pushes:
			r.output = output{kind: imageOutput, name: p.newName("image")}
		case p.percent(50):
			r.export = &export{cache: cache{shared.kind, p.newName("cache")}, mode: "max", compression: shared.compression}
		}
		requests[i] = r
	}
	return requests
}

// describe prints the sequence up to and including one action.
func (s sequence) describe(last int) string {
	var text strings.Builder
	fmt.Fprintf(&text, "Seed %d. To play it again: go test ./integration/sequences -run '%s$' -sequences 1 -first-seed %[1]d\n", s.seed, s.test)
	fmt.Fprintf(&text, "\nThe Dockerfile at first (`step` is stepScript):\n%s\nActions:\n", s.first.dockerfile)
	for i, a := range s.actions[:last+1] {
		fmt.Fprintf(&text, "  %2d. %s\n", i, a)
	}
	if final := s.actions[last].source.dockerfile; final != "" && final != s.first.dockerfile {
		fmt.Fprintf(&text, "\nThe Dockerfile by then:\n%s", final)
	}
	return text.String()
}
