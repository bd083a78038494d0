package sequences

// This file generates and edits a Dockerfile and its build context.

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
)

// dice is the source of every random choice in a sequence.
type dice struct{ *rand.Rand }

func (d dice) percent(chance int) bool { return d.IntN(100) < chance }

func oneOf[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

// registryPlaceholder stands for the registry's address in a Dockerfile.
const registryPlaceholder = "REGISTRY"

// In a team's project, one file of the context lists the dependencies, and another holds the code that needs them.
const dependencyFile, codeFile = "one", "two"

var contextFiles = [...]string{dependencyFile, codeFile, "dir/three"}

// source is a build's input: a Dockerfile and its context.
type source struct {
	dockerfile string
	// versions holds the content of each of contextFiles.
	versions [len(contextFiles)]int
	// bug names the step that fails when it reads codeFile, if there is one.
	bug string
	// steps has each RUN and COPY by its name, such as "s0.1". A stage's name stands for its last step.
	steps map[string]*node
}

// node is a RUN or a COPY in the graph of a Dockerfile.
type node struct {
	// label is how a recording lists the step if it ran.
	label         string
	stage         string
	hasCacheMount bool
	isOnGzipBase  bool
	// inputs starts with the step below, which is nil for the first step on an image.
	inputs []*node
}

// needs returns the labels of the step and of all the steps that a hit on it spares.
func (n *node) needs() (labels []string) {
	if n == nil {
		return nil
	}
	for _, input := range n.inputs {
		labels = append(labels, input.needs()...)
	}
	return without(append(labels, n.label), nil)
}

var fromFlag = regexp.MustCompile(`from=(s\d+)`)

type instruction struct {
	// text is the whole line, except for a RUN's call of stepScript and what comes after that.
	text, after string
	// step is the name of a RUN, and empty for anything else.
	step    string
	version int
}

func (i instruction) String() string {
	if i.step == "" {
		return i.text
	}
	return fmt.Sprintf("%s step %s v%d%s", i.text, i.step, i.version, i.after)
}

type stage struct {
	name, from   string
	instructions []instruction
}

// steps returns the stage's RUN instructions. Unless it is from scratch, there is at least one.
func (s *stage) steps() (steps []*instruction) {
	for i := range s.instructions {
		if s.instructions[i].step != "" {
			steps = append(steps, &s.instructions[i])
		}
	}
	return steps
}

// project is a source that can be edited.
type project struct {
	dice
	stages   []*stage
	versions [len(contextFiles)]int
	// mountsTravel gives most steps a cache mount. No such mount has from=, so all of them can be exported.
	mountsTravel bool
}

func newProject(d dice, mountsTravel bool) *project {
	p := &project{dice: d, mountsTravel: mountsTravel}
	count := oneOf(d, 1, 2, 2, 2, 3, 3)
	for i := range count {
		s := &stage{name: fmt.Sprint("s", i), from: registryPlaceholder + "/" + oneOf(d, gzipBase, chunkedBase)}
		switch {
		case i > 0 && i == count-1 && d.percent(20):
			s.from = "scratch"
		case i > 0 && d.percent(35):
			s.from = oneOf(d, p.stages...).name
		}
		p.stages = append(p.stages, s)
		for range 1 + d.IntN(3) {
			p.addInstruction(i)
		}
		if s.from != "scratch" && (len(s.steps()) == 0 || d.percent(40)) {
			s.instructions = append(s.instructions, p.newRun(i))
		}
	}
	return p
}

func (p *project) source() source {
	var text strings.Builder
	steps := map[string]*node{}
	for _, s := range p.stages {
		fmt.Fprintf(&text, "FROM %s AS %s\n", s.from, s.name)
		steps[s.name] = steps[s.from]
		for position, i := range s.instructions {
			fmt.Fprintln(&text, i)
			if strings.HasPrefix(i.text, "USER") || strings.HasPrefix(i.text, "ARG") {
				continue
			}
			n := &node{label: i.text, stage: s.name, hasCacheMount: strings.Contains(i.text, "type=cache"), inputs: []*node{steps[s.name]}}
			n.isOnGzipBase = strings.HasSuffix(s.from, gzipBase) || n.inputs[0] != nil && n.inputs[0].isOnGzipBase
			if i.step != "" {
				n.label = fmt.Sprintf("%s v%d", i.step, i.version)
			}
			for _, match := range fromFlag.FindAllStringSubmatch(i.text, -1) {
				n.inputs = append(n.inputs, steps[match[1]])
			}
			steps[fmt.Sprint(s.name, ".", position)], steps[s.name] = n, n
		}
	}
	return source{dockerfile: text.String(), versions: p.versions, steps: steps}
}

// target picks a random stage to build, usually the last.
func (p *project) target() string {
	if p.percent(65) {
		return p.stages[len(p.stages)-1].name
	}
	return oneOf(p.dice, p.stages...).name
}

// edit makes one random change, and returns its description.
func (p *project) edit() string {
	index := max(p.IntN(len(p.stages)), p.IntN(len(p.stages)))
	s := p.stages[index]
	switch steps := s.steps(); {
	case p.percent(15):
		file := p.IntN(len(contextFiles))
		p.versions[file]++
		return "change " + contextFiles[file] + " in the context"
	case len(steps) == 0 || p.percent(35):
		p.addInstruction(index)
		return fmt.Sprintf("add to %s: %s", s.name, s.instructions[len(s.instructions)-1])
	default:
		step := steps[max(p.IntN(len(steps)), p.IntN(len(steps)))]
		step.version++
		return fmt.Sprintf("change step %s to v%d", step.step, step.version)
	}
}

func (p *project) addInstruction(index int) {
	s := p.stages[index]
	var next instruction
	switch {
	case s.from == "scratch" || p.percent(30):
		next = p.newCopy(index)
	case p.percent(10):
		next = instruction{text: "USER " + oneOf(p.dice, "1000:1000", "1000:1000", "0")}
	default:
		next = p.newRun(index)
	}
	s.instructions = append(s.instructions, next)
}

// addLargeCopy makes the last stage copy many files from the stage before it, and describes that edit.
func (p *project) addLargeCopy() string {
	from, s := p.stages[len(p.stages)-2], p.stages[len(p.stages)-1]
	next := instruction{text: fmt.Sprintf("COPY --from=%s /tree /copy-%s", from.name, s.nextName())}
	s.instructions = append(s.instructions, next)
	return fmt.Sprintf("add to %s: %s", s.name, next)
}

// nextName returns a unique name, so that no two instructions have the same cache key.
func (s *stage) nextName() string { return fmt.Sprint(s.name, ".", len(s.instructions)) }

// earlierPath picks a stage before the given one, and a directory in it.
func (p *project) earlierPath(index int) (stage, dir string) {
	s := oneOf(p.dice, p.stages[:index]...)
	return s.name, oneOf(p.dice, "/out", "/data", "/out/"+oneOf(p.dice, s.steps()...).step)
}

func (p *project) newCopy(index int) instruction {
	text := "COPY" + oneOf(p.dice, "", "", " --link") + oneOf(p.dice, "", "", "", " --chown=7:8", " --chmod=750")
	from := oneOf(p.dice, "one", "two", "dir")
	if index > 0 && p.percent(75) {
		s := oneOf(p.dice, p.stages[:index]...)
		step := "/out/" + oneOf(p.dice, s.steps()...).step
		from = "--from=" + s.name + " " + oneOf(p.dice, "/out", step, step+"/file", "/tree", "/tree/many")
	}
	return instruction{text: fmt.Sprintf("%s %s /copy-%s", text, from, p.stages[index].nextName())}
}

// changes are commands that modify existing files. A command may fail, if an earlier step has removed the file or the
// user lacks permission.
var changes = []string{
	"rm /data/a", "rm -r /data/dir", "rm -r /data/dir; mkdir -m 777 /data/dir", "rm -r /copy-*",
	"echo more >> /data/b", "chmod 604 /data/b", "mv /data/b /data/moved", "ln /data/a /data/hard",
	"rm /tree/many/1; chmod 604 /tree/many/2",
}

func (p *project) newRun(index int) instruction {
	s := p.stages[index]
	name, text := s.nextName(), "RUN"
	switch {
	case index > 0 && p.percent(25):
		from, dir := p.earlierPath(index)
		text += fmt.Sprintf(" --mount=from=%s,source=%s,target=/bound", from, dir)
	case p.percent(8):
		text += " --mount=source=dir,target=/bound"
	}
	if p.percent(35) || p.mountsTravel && p.percent(80) {
		text += " " + p.cacheMount(index)
	}
	switch {
	case p.percent(35):
		text += " { " + oneOf(p.dice, changes...) + "; } 2>/dev/null;"
	case p.percent(6):
		text += fmt.Sprintf(" echo saw %s on one filesystem: $(du -ax /data /out | wc -l) files;", name)
	}
	return instruction{text: text, step: name}
}

// cacheMount returns a cache mount flag. A mount is shared only within a stage, because stages may run in any order.
func (p *project) cacheMount(index int) string {
	s := p.stages[index]
	for _, earlier := range s.instructions {
		for flag := range strings.FieldsSeq(earlier.text) {
			if strings.HasPrefix(flag, "--mount=type=cache") {
				return flag
			}
		}
	}
	flag := "--mount=type=cache,target=/cache,id=" + s.name
	if index > 0 && !p.mountsTravel && p.percent(50) {
		from, dir := p.earlierPath(index)
		return flag + ",from=" + from + ",source=" + dir
	}
	return flag + oneOf(p.dice, "", ",sharing=locked", ",uid=1000")
}
