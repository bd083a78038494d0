package profiles

import (
	"hash/fnv"
	"slices"
	"strings"
	"unicode"
)

// Command identifies a step, so that similar steps can be matched. It holds short hashes of the words in the
// step's command line, sorted. It is never nil.
type Command []uint16

const (
	maxWords = 48
	// Two commands are similar if they share more than this fraction of their words.
	leastLikeness = 0.5
)

// CommandOf returns the Command for a step's arguments. It leaves out the shell, and any word with several
// digits, because versions, dates and hashes change from build to build.
func CommandOf(arguments []string) Command {
	if len(arguments) > 2 && arguments[len(arguments)-2] == "-c" {
		arguments = arguments[len(arguments)-1:]
	}
	command := Command{}
	isSeparator := func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(";&|()<>`'\"=\\", r) }
	for word := range strings.FieldsFuncSeq(strings.Join(arguments, " "), isSeparator) {
		if strings.IndexFunc(word, unicode.IsDigit) == strings.LastIndexFunc(word, unicode.IsDigit) {
			hash := fnv.New32a()
			hash.Write([]byte(word))
			command = append(command, uint16(hash.Sum32()>>16^hash.Sum32()))
		}
	}
	slices.Sort(command)
	command = slices.Compact(command)
	return command[:min(len(command), maxWords)]
}

func (c Command) likeness(other Command) float64 {
	shared := 0
	for _, word := range c {
		if slices.Contains(other, word) {
			shared++
		}
	}
	if all := len(c) + len(other) - shared; all > 0 {
		return float64(shared) / float64(all)
	}
	return 1
}
