package explain

// This file finds the ARG, ENV, USER, SHELL and WORKDIR instructions that can affect a step. It evaluates none of them.

import (
	"regexp"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/lazylayer/lazylayer/internal/steplist"
)

// definition is one variable of an ARG or ENV instruction.
type definition struct {
	name, value string
	isArgument  bool
	node        *parser.Node
}

func definitionsIn(node *parser.Node) (found []definition) {
	switch keywordOf(node) {
	case "ARG":
		for word := node.Next; word != nil; word = word.Next {
			name, value, _ := strings.Cut(word.Value, "=")
			found = append(found, definition{name, value, true, node})
		}
	case "ENV": // the parser yields a name, a value and a separator for each variable
		for word := node.Next; word != nil && word.Next != nil && word.Next.Next != nil; word = word.Next.Next.Next {
			found = append(found, definition{word.Value, word.Next.Value, false, node})
		}
	}
	return found
}

var reference = regexp.MustCompile(`\$\{?(\w+)`)

func referencesIn(text string) (names []string) {
	for _, match := range reference.FindAllStringSubmatch(text, -1) {
		names = append(names, match[1])
	}
	return names
}

// scope is what a step depends on besides its own instruction and its inputs.
type scope struct {
	// definitions has the nearest first.
	definitions []definition
	// undefined has the variables for which the Dockerfile has no final value, such as TARGETARCH.
	undefined map[string]bool
	// settings has a hash of the text of the USER, SHELL and WORKDIR instructions that apply.
	settings map[string]steplist.Hash
}

// scopeOf walks back from an instruction. environment has the names that the step gets without referring to them.
func (d *dockerfile) scopeOf(position int, environment []string) scope {
	nodes := d.nodes()
	s := scope{undefined: map[string]bool{}, settings: map[string]steplist.Hash{}}
	want := func(names []string) {
		for _, name := range names {
			s.undefined[name] = true
		}
	}
	want(environment)
	want(referencesIn(textOf(nodes[position])))
	earlier, certain := d.before(position)
	for i, node := range earlier {
		keyword := keywordOf(node)
		// A relative WORKDIR builds on the previous one. Of USER and SHELL, only the last one counts.
		onlyLastCounts := keyword == "USER" || keyword == "SHELL" && keywordOf(nodes[position]) == "RUN"
		if keyword == "WORKDIR" || onlyLastCounts && s.settings[keyword] == "" {
			s.settings[keyword] = steplist.HashOf(s.settings[keyword], hashOfText(node))
			want(referencesIn(node.Original))
		}
		// A FROM with a variable chooses among the earlier stages, which can differ in their variables alone.
		base, _ := stageNamesOf(node)
		if keyword == "FROM" && variableStage.MatchString(base) && slices.ContainsFunc(earlier[i+1:], isFrom) {
			want(referencesIn(node.Original))
		}
		for _, defined := range slices.Backward(definitionsIn(node)) {
			if s.undefined[defined.name] {
				s.definitions = append(s.definitions, defined)
				// An ARG without a default takes its value from an earlier one.
				if i < certain && (!defined.isArgument || defined.value != "") {
					delete(s.undefined, defined.name)
				}
				want(referencesIn(defined.value))
			}
		}
	}
	return s
}

// before returns, nearest first, the instructions that come before a step: those of its stage, those of the stages that
// it builds on, and the global ARGs. A FROM with a variable may name any earlier stage, so all of those are included.
// certain counts the instructions before that point.
func (d *dockerfile) before(position int) (earlier []*parser.Node, certain int) {
	var stages [][]*parser.Node // the first has the global ARGs, and each of the others starts with its FROM
	stages = append(stages, nil)
	for _, node := range d.nodes()[:position] {
		if isFrom(node) {
			stages = append(stages, nil)
		}
		stages[len(stages)-1] = append(stages[len(stages)-1], node)
	}
	isWanted, isExact, parent := !isFrom(d.nodes()[position]), true, ""
	for i, stage := range slices.Backward(stages) {
		var base, name string
		if i > 0 {
			base, name = stageNamesOf(stage[0])
		}
		if isWanted || i == 0 || name != "" && (name == parent || !isExact) {
			for _, node := range slices.Backward(stage) {
				earlier = append(earlier, node)
			}
			if isExact {
				certain = len(earlier)
			}
			parent, isExact = base, isExact && !variableStage.MatchString(base)
		}
		isWanted = false
	}
	return earlier, certain
}

func isFrom(node *parser.Node) bool { return keywordOf(node) == "FROM" }

// variableStage matches a base that has a variable and can still be a stage's name, unlike "golang:$VERSION".
var variableStage = regexp.MustCompile(`^[\w.-]*(\$(\{[^}]*\})?[\w.-]*)+$`)

// stageNamesOf reads "FROM base AS name".
func stageNamesOf(from *parser.Node) (base, name string) {
	for i, word := 0, from.Next; word != nil; i, word = i+1, word.Next {
		switch i {
		case 0:
			base = strings.ToLower(word.Value)
		case 2:
			name = strings.ToLower(word.Value)
		}
	}
	return base, name
}
