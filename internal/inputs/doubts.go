package inputs

// A new checkout makes a tool build everything, and so hides what the tool does not track: make misses a change of
// flags or of the compiler, and a deleted source. This file finds the changes after which files must still look new.

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// The kinds of doubt. Their order is part of the format.
const (
	// doubtOfAll is a change that every tool misses if files look old.
	doubtOfAll = iota
	// doubtOfMake is a change that cargo tracks, except in what a build script does.
	doubtOfMake
	// doubtOfBuildScripts is a new state of git, from which build scripts take a version.
	doubtOfBuildScripts
	doubtKinds
)

const maxCommands = 1024

// recipes match the names of files that hold compiler flags, and that outputs seldom depend on.
var recipes = []string{"[Mm]akefile", "[Mm]akefile.*", "GNUmakefile", "*.mk", "*.mak", "*.sh", "configure.ac"}

// headerSuffixes end the names of files that C and C++ sources include. A makefile often lists none of them.
var headerSuffixes = []string{".h", ".hh", ".hpp", ".hxx", ".inc", ".inl", ".ipp", ".tpp", ".def"}

// Command stands for what a step runs. Zero means unknown.
type Command uint64

// CommandOf hashes the parts of a command.
func CommandOf(parts ...[]string) Command { return Command(hashOf(fmt.Appendf(nil, "%q", parts))) }

// Step is a step that is about to get the mount.
type Step struct {
	Command Command
	// Sessions name the builds that the step belongs to.
	Sessions []string
	// Time is the present second, or the next one if an earlier build has written to the mount in this one.
	Time int64
	// TracksHeaders is set if the mount has a compiler's lists of what each source includes.
	TracksHeaders bool
}

// build is the latest build that has had the mount.
type build struct {
	sessions []string
	// began is the Time of its first step. It is zero if the record was empty, since all inputs then count as changed.
	began           int64
	earlierCommands []Command
}

// AddStep notes a step's command and its doubts, and reports whether that has changed the record. A doubt lasts until
// the outputs are made again, because this step may see only some inputs, or build nothing. Call AddStep before Update.
func (r *Record) AddStep(step Step, changes *Changes) bool {
	commands, doubted := r.commands, r.doubted
	if !slices.ContainsFunc(step.Sessions, func(id string) bool { return slices.Contains(r.build.sessions, id) }) {
		r.build, r.commands = build{sessions: step.Sessions, earlierCommands: r.commands}, nil
		if len(r.entries) > 0 {
			r.build.began = step.Time
		}
	}
	if !slices.Contains(r.build.earlierCommands, step.Command) {
		changes.doubts[doubtOfMake] = "the last build did not run this command, with this environment, directory and user"
	}
	if changes.header != "" && !step.TracksHeaders && changes.doubts[doubtOfMake] == "" {
		changes.doubts[doubtOfMake] = fmt.Sprintf("%.200q has changed, and nothing lists the sources that include it", changes.header)
	}
	at, isListed := slices.BinarySearch(r.commands, step.Command)
	if !isListed && step.Command != 0 && len(r.commands) < maxCommands {
		r.commands = slices.Insert(slices.Clone(r.commands), at, step.Command)
	}
	for kind, reason := range changes.doubts {
		if reason != "" {
			r.doubted[kind] = max(r.doubted[kind], r.build.began)
		}
	}
	return doubted != r.doubted || !slices.Equal(commands, r.commands)
}

func isInGit(filePath string) bool { return strings.Contains(filePath+"/", "/.git/") }

func isRecipe(f *File) bool {
	return slices.ContainsFunc(recipes, func(pattern string) bool {
		matches, _ := path.Match(pattern, f.Name) // the patterns are valid
		return matches
	})
}

// noteChanged is called for a file that is new, or differs from old.
func (c *comparison) noteChanged(filePath string, f *File, old entry) {
	doubt := func(kind int, format string) {
		if c.doubts[kind] == "" {
			c.doubts[kind] = fmt.Sprintf(format, filePath)
		}
	}
	switch {
	case isInGit(filePath):
		doubt(doubtOfBuildScripts, "%.200q has changed")
	case f.Type == unix.S_IFLNK: // a tool looks at the time of its target, which may not have changed
		doubt(doubtOfAll, "the symlink %.200q has changed")
	case c.doubts[doubtOfMake] != "":
	case f.Type == unix.S_IFDIR:
		if c.hasLostName(filePath, f, old) {
			doubt(doubtOfMake, "a name was removed from %.200q")
		}
	case f.content == 0:
		doubt(doubtOfMake, "%.200q comes from an image, a RUN or a cached layer that has changed")
	case f.isProgram || isRecipe(f):
		doubt(doubtOfMake, "%.200q has changed")
	case slices.Contains(headerSuffixes, strings.ToLower(path.Ext(f.Name))):
		c.header = filePath
	}
}

// hasLostName reports whether a directory may lack a name that it had. The record has only a hash of those names.
func (c *comparison) hasLostName(dirPath string, dir *File, old entry) bool {
	var known []*File
	hasRecorded := false
	for _, f := range dir.children {
		_, isRecorded := c.record.entries[hashOfPath([]byte(dirPath+"/"+f.Name))]
		if !f.isMountPoint && (isRecorded || !f.isTracked()) {
			known, hasRecorded = append(known, f), hasRecorded || isRecorded
		}
	}
	if old.content == 0 { // the directory is new, unless Update has left it out
		return hasRecorded
	}
	return hashOfNames(known) != old.content
}
