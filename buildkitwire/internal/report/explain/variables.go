package explain

// This file explains a step whose instruction is the same, but whose key is not. The cache holds nothing that depends
// on a single argument's value. The changed variable is therefore found by ruling out the others.

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// variable is a possible cause.
type variable struct {
	name       string
	isArgument bool
}

func (v variable) String() string {
	if v.isArgument {
		return fmt.Sprintf("the build argument %.100q", v.name)
	}
	return fmt.Sprintf("the variable %.100q", v.name)
}

func (c *comparison) changedSettings(s *step, old *steplist.Step) string {
	now := s.described()
	if old.Platform != now.Platform {
		return otherPlatform(old)
	}
	if s.kind == steplist.Run && (old.Variables == nil || now.Variables == nil) {
		return "its variables or options have changed; cannot tell which, because the Dockerfile computes a variable's name"
	}
	var changes []string
	for _, keyword := range []string{"USER", "SHELL", "WORKDIR"} {
		if old.Settings[keyword] != now.Settings[keyword] {
			changes = append(changes, "the "+keyword+" before it has changed")
		}
	}
	if old.Settings[runOptions] != now.Settings[runOptions] {
		changes = append(changes, "the build's options for RUN steps have changed, such as the network, hosts or ulimits")
	}
	var added, removed []variable
	for _, name := range now.Variables {
		if !slices.Contains(old.Variables, name) {
			added = append(added, s.variable(name))
		}
	}
	for _, name := range old.Variables {
		if !slices.Contains(now.Variables, name) {
			removed = append(removed, variable{name, c.wasArgument(name)})
		}
	}
	certain, possible := c.changedVariables(s, old)
	// An edit that has removed one variable from a line need not have changed the other.
	certain = slices.DeleteFunc(certain, func(v variable) bool { return slices.Contains(added, v) || len(removed) > 0 })
	if len(certain) > 0 && len(possible) > 0 { // the edit may only have reformatted the line
		changes, certain = append(changes, "the line that sets "+certain[0].String()+" has changed"), nil
	}
	changes = slices.Concat(changes, saying(added, "been added"), saying(removed, "been removed"), saying(certain, "changed"))
	if len(changes) > 0 {
		return strings.Join(changes, "; ")
	}
	return c.oneOf(s, old, possible)
}

// oneOf lists the possible causes of a change that elimination could not narrow down further.
func (c *comparison) oneOf(s *step, old *steplist.Step, possible []variable) string {
	var others []string
	if c.BuildKit != compat.BuildKitVersion() {
		others = append(others, "BuildKit's version")
	}
	if old.Settings[definedNames] != s.described().Settings[definedNames] {
		others = append(others, "the sequence of ARG and ENV lines before it")
	}
	if s.origin.file.hasOtherBuilds {
		others = append(others, "a variable of the target that it builds on")
	}
	if c.hasOtherPlatforms(s) {
		others = append(others, "the target platform")
	}
	for _, v := range possible {
		others = append(others, v.String())
	}
	switch len(others) {
	case 0:
		return "its definition has changed, though its instruction has not; cannot tell how"
	case 1:
		return others[0] + " has changed"
	default:
		return listOf(others, "or") + " has changed; cannot tell which, because the cache stores no values"
	}
}

// changedVariables returns those of a step's variables that are known to have changed, and those that may have.
func (c *comparison) changedVariables(s *step, old *steplist.Step) (certain, possible []variable) {
	file := s.origin.file
	if file == nil {
		return nil, nil
	}
	isGiven := func(name string) bool { return slices.Contains(file.arguments, name) || c.wasArgument(name) }
	isSameFile := hasDockerfile(c.Dockerfiles, file.hash)
	// The only edit may be a removed line, which is not among the nodes.
	hasOneEdit := hasShortened(c.Dockerfiles, file.hash)
	unchanged := c.unchangedVariables(s)
	edited := map[int]bool{} // by line
	for _, node := range file.nodes() {
		if !isSameFile && len(definitionsIn(node)) > 0 {
			rest := file.hashWithout(node)
			edited[node.StartLine] = hasDockerfile(c.Dockerfiles, rest) || hasShortened(c.Dockerfiles, rest)
			hasOneEdit = hasOneEdit || edited[node.StartLine]
		}
	}
	for _, defined := range s.scope().definitions {
		v, isEdited := variable{defined.name, defined.isArgument}, edited[defined.node.StartLine]
		canBeGiven := v.isArgument && (isGiven(v.name) || file.hasOtherBuilds)
		switch {
		case unchanged[defined] || slices.Contains(certain, v) || slices.Contains(possible, v):
		case isEdited && !canBeGiven && len(definitionsIn(defined.node)) == 1:
			certain = append(certain, v)
		case isEdited || canBeGiven || !isSameFile && !hasOneEdit:
			possible = append(possible, v)
		}
	}
	// A base image's ONBUILD can declare arguments too, and a few arguments need no declaration.
	for _, name := range c.allArguments(file) {
		v := variable{name, true}
		isUndeclared := !slices.ContainsFunc(s.scope().definitions, func(d definition) bool { return d.name == name })
		if isUndeclared && (slices.Contains(old.Variables, name) || affectsWithoutDeclaration(name, s.kind)) {
			possible = append(possible, v)
		}
	}
	slices.SortFunc(possible, func(a, b variable) int { return strings.Compare(a.name, b.name) })
	return certain, possible
}

func affectsWithoutDeclaration(name string, kind steplist.Kind) bool {
	return kind == steplist.File && name == "SOURCE_DATE_EPOCH" ||
		kind == steplist.Run && (name == "BUILDKIT_SANDBOX_HOSTNAME" || name == "BUILDKIT_CACHE_MOUNT_NS")
}

// unchangedVariables returns the definitions that an earlier RUN has in its environment. That RUN has the same key as
// in the cache, so these variables have the same values.
func (c *comparison) unchangedVariables(s *step) map[definition]bool {
	unchanged := map[definition]bool{}
	for below := s.bases(); len(below) > 0; below = below[0].bases() {
		if run := below[0]; run.kind == steplist.Run && run.origin.file == s.origin.file && c.twinOf(run) != nil {
			names := run.variables()
			for _, defined := range run.scope().definitions {
				if i := slices.Index(names, defined.name); i >= 0 { // only the nearest definition is in the environment
					unchanged[defined], names = true, slices.Delete(names, i, i+1)
				}
			}
		}
	}
	// A global ARG reaches a step only through the stage's own ARG of that name.
	for _, defined := range s.scope().definitions {
		if defined.isArgument && defined.value == "" && unchanged[defined] {
			for _, outer := range s.scope().definitions {
				if outer.isArgument && outer.name == defined.name && outer.node.StartLine < defined.node.StartLine {
					unchanged[outer] = true
				}
			}
		}
	}
	return unchanged
}

func (s *step) variable(name string) variable {
	i := slices.IndexFunc(s.scope().definitions, func(d definition) bool { return d.name == name })
	return variable{name, i >= 0 && s.scope().definitions[i].isArgument}
}

func (l *storedList) wasArgument(name string) bool {
	return slices.ContainsFunc(l.Dockerfiles, func(d steplist.Dockerfile) bool { return slices.Contains(d.Arguments, name) })
}

// allArguments returns the names of the arguments that the client gave to either build.
func (l *storedList) allArguments(file *dockerfile) []string {
	names := slices.Clone(file.arguments)
	for _, d := range l.Dockerfiles {
		names = append(names, d.Arguments...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// hasOtherPlatforms reports whether a step uses TARGETARCH or the like, and the cache was built for other targets.
func (l *storedList) hasOtherPlatforms(s *step) bool {
	isOfTarget := func(name string) bool { return strings.HasPrefix(name, "TARGET") }
	hasSame := func(d steplist.Dockerfile) bool { return d.Platforms == s.origin.file.platforms }
	usesTarget := slices.ContainsFunc(slices.Collect(maps.Keys(s.scope().undefined)), isOfTarget)
	return usesTarget && !slices.ContainsFunc(l.Dockerfiles, hasSame)
}

// listOf returns "a, b and c".
func listOf[Item string | variable](items []Item, conjunction string) string {
	var names []string
	for _, item := range items[:min(len(items), maxNamed)] {
		names = append(names, fmt.Sprint(item))
	}
	if more := len(items) - len(names); more > 0 {
		names = append(names, fmt.Sprintf("%d more", more))
	}
	if last := len(names) - 1; last > 0 {
		return strings.Join(names[:last], ", ") + " " + conjunction + " " + names[last]
	}
	return names[0]
}

// saying returns the sentence "a and b have done", or none if there are no subjects.
func saying(subjects []variable, done string) []string {
	switch len(subjects) {
	case 0:
		return nil
	case 1:
		return []string{subjects[0].String() + " has " + done}
	}
	return []string{listOf(subjects, "and") + " have " + done}
}

func hasDockerfile(stored []steplist.Dockerfile, whole steplist.Hash) bool {
	return slices.ContainsFunc(stored, func(d steplist.Dockerfile) bool { return d.Whole == whole })
}

// hasShortened reports whether removing one ARG or ENV instruction from a stored Dockerfile gives the hash.
func hasShortened(stored []steplist.Dockerfile, rest steplist.Hash) bool {
	return slices.ContainsFunc(stored, func(d steplist.Dockerfile) bool { return slices.Contains(d.Without, rest) })
}
