package explain

// This file maps steps to the Dockerfile instructions that they come from. A step's name in the progress cannot be
// stored, because BuildKit has expanded the build arguments in it.

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/pb"

	"github.com/lazylayer/lazylayer/internal/steplist"
)

// request is the part of a frontend's options that can change a step. It has no argument's value.
type request struct {
	arguments []string
	platforms string
	// hasOtherBuilds is set if the result includes other targets of a bake, whose arguments are unknown.
	hasOtherBuilds bool
}

func requestOf(options map[string]string, hasOtherBuilds bool) request {
	r := request{platforms: options["platform"], hasOtherBuilds: hasOtherBuilds}
	for _, key := range slices.Sorted(maps.Keys(options)) {
		if name, ok := strings.CutPrefix(key, "build-arg:"); ok {
			r.arguments = append(r.arguments, name)
		}
	}
	return r
}

type dockerfile struct {
	request
	text []byte
	hash steplist.Hash
	// nodes has one node for each instruction, and none if the text cannot be parsed.
	nodes func() []*parser.Node
}

func newDockerfile(text []byte, r request) *dockerfile {
	return &dockerfile{r, text, steplist.HashOf(string(text)), sync.OnceValue(func() []*parser.Node {
		parsed, err := parser.Parse(bytes.NewReader(text))
		if err != nil { // a custom frontend may have its own syntax
			return nil
		}
		return parsed.AST.Children
	})}
}

func (d *dockerfile) hashWithout(node *parser.Node) steplist.Hash {
	lines := slices.Collect(bytes.Lines(d.text))
	lines = slices.Delete(lines, min(node.StartLine-1, len(lines)), min(node.EndLine, len(lines)))
	return steplist.HashOf(string(bytes.Join(lines, nil)))
}

func (d *dockerfile) stored() steplist.Dockerfile {
	stored := steplist.Dockerfile{Whole: d.hash, Arguments: d.arguments, Platforms: d.platforms}
	for _, node := range d.nodes() {
		if len(definitionsIn(node)) > 0 {
			stored.Without = append(stored.Without, d.hashWithout(node))
		}
	}
	return stored
}

func (d *dockerfile) has(text steplist.Hash) bool {
	return slices.ContainsFunc(d.nodes(), func(node *parser.Node) bool { return hashOfText(node) == text })
}

// hasComputedNames reports whether a variable's name contains a variable. Such a name would reveal that variable's value.
func (d *dockerfile) hasComputedNames() bool {
	isComputed := func(defined definition) bool { return strings.Contains(defined.name, "$") }
	return slices.ContainsFunc(d.nodes(), func(n *parser.Node) bool { return slices.ContainsFunc(definitionsIn(n), isComputed) })
}

// hasComputedSources reports whether an instruction has a variable in the paths that it copies or mounts.
func hasComputedSources(node *parser.Node) bool {
	if keywordOf(node) == "RUN" {
		return slices.ContainsFunc(node.Flags, computedMountSource.MatchString)
	}
	for word := node.Next; word != nil && word.Next != nil; word = word.Next { // the last word is the destination
		if strings.Contains(word.Value, "$") {
			return true
		}
	}
	return false
}

var computedMountSource = regexp.MustCompile(`(?i)\b(source|src)=[^,]*\$`)

func keywordOf(node *parser.Node) string { return strings.ToUpper(node.Value) }

// textOf returns an instruction as it is written, with its here-documents.
func textOf(node *parser.Node) string {
	text := node.Original
	for _, document := range node.Heredocs {
		text += "\n" + document.Content
	}
	return text
}

func hashOfText(node *parser.Node) steplist.Hash { return steplist.HashOf(textOf(node)) }

// origin says where a step is in a Dockerfile.
type origin struct {
	file *dockerfile
	line int
	// name is the step's name in this build's progress.
	name string
}

// position returns the index of the instruction among the file's nodes, or -1.
func (o origin) position() int {
	if o.file == nil {
		return -1
	}
	return slices.IndexFunc(o.file.nodes(), func(n *parser.Node) bool { return n.StartLine <= o.line && o.line <= n.EndLine })
}

// node returns the instruction, or nil.
func (o origin) node() *parser.Node {
	if position := o.position(); position >= 0 {
		return o.file.nodes()[position]
	}
	return nil
}

// progressPrefix matches "[linux/arm64 build  2/10] ".
var progressPrefix = regexp.MustCompile(`^\[(.*?) *(\d+)/\d+\] `)

// place is where the progress puts a step.
type place struct {
	// prefix is the whole text in brackets, and target the platform in it, if there is one.
	prefix, target, stage string
	number                int
}

func (o origin) place() place {
	match := progressPrefix.FindStringSubmatch(o.name)
	if match == nil {
		return place{}
	}
	p := place{prefix: match[0]}
	p.number, _ = strconv.Atoi(match[2])
	for word := range strings.FieldsSeq(match[1]) {
		if strings.Contains(word, "/") {
			p.target = word
		} else {
			p.stage = word
		}
	}
	// The progress leaves out the name of a Dockerfile's only stage. Adding a second stage must not rename the first.
	if p.stage == "" {
		p.stage = o.enclosingStage()
	}
	return p
}

// enclosingStage returns the name of the stage that has the line.
func (o origin) enclosingStage() (stage string) {
	var count int
	for _, node := range o.file.nodes()[:o.position()+1] {
		if isFrom(node) {
			_, name := stageNamesOf(node)
			stage, count = cmp.Or(name, fmt.Sprint("stage-", count)), count+1
		}
	}
	return stage
}

// isInNamedStage reports whether the line belongs to the stage that the step's name mentions.
func (o origin) isInNamedStage() bool {
	return o.place().stage == o.enclosingStage()
}

// instructionIndex has each step under its digest, and also under its name, because a source policy or --no-cache
// can change the digest.
type instructionIndex map[string]origin

func (index instructionIndex) add(definition *pb.Definition, r request) {
	var files []*dockerfile
	for _, info := range definition.GetSource().GetInfos() {
		// Older versions of the Dockerfile frontend name no language.
		file := newDockerfile(info.GetData(), r)
		language := info.GetLanguage()
		isDockerfile := language == "Dockerfile" || language == "" && slices.ContainsFunc(file.nodes(), isFrom)
		if !isDockerfile {
			file = nil
		}
		files = append(files, file)
	}
	for vertex, locations := range definition.GetSource().GetLocations() {
		name := definition.GetMetadata()[vertex].GetDescription()["llb.customname"]
		var candidates []origin
		for _, location := range locations.GetLocations() {
			if i := int(location.GetSourceIndex()); i >= 0 && i < len(files) && files[i] != nil && len(location.GetRanges()) > 0 {
				candidates = append(candidates, origin{files[i], int(location.GetRanges()[0].GetStart().GetLine()), name})
			}
		}
		// Stages with the same FROM share one step, which the progress names after one of them.
		if len(candidates) > 1 {
			candidates = candidates[max(slices.IndexFunc(candidates, origin.isInNamedStage), 0):]
		}
		if len(candidates) > 0 {
			index[vertex], index[name] = candidates[0], candidates[0]
		}
	}
}

// originOf returns the zero value for a step that comes from no instruction.
func (index instructionIndex) originOf(v solver.Vertex) origin {
	if found, ok := index[v.Digest().String()]; ok {
		return found
	}
	return index[v.Name()]
}
