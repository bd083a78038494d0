package steplist

// An instruction can hold a token anywhere: in an assignment, a flag, an argument or a URL. So a list keeps only the
// parts that are recognized here, and drops the program's name whenever its position is in doubt.

import (
	"cmp"
	"path"
	"regexp"
	"strings"
)

const (
	variable = `\$\w|\$\{\w+\}`
	// plainWord matches a shell word without an escape, a substitution or an operator, since those can hide its end.
	plainWord = `(?:[^\s"'\\$;&|<>()\x60]|` + variable + `|'[^'\\]*'|"(?:[^"\\$\x60]|` + variable + `)*")*`
	program   = `([\w./][\w./+-]{0,99})`
	execForm  = `\[ ?"` + program + `"`
	shellForm = `(?:\w+=` + plainWord + ` )*` + program + `(?:$|[ ;])`
)

var (
	keyword       = regexp.MustCompile(`^[A-Za-z]{1,11}\b`)
	runAndProgram = regexp.MustCompile(`^(?i:RUN) (?:--` + plainWord + ` )*(?:` + execForm + `|` + shellForm + `)`)
)

// Outline returns an instruction's keyword, followed for a RUN by the name of its first program: "RUN make".
func Outline(instruction string) string {
	instruction = strings.Join(strings.Fields(instruction), " ")
	if match := runAndProgram.FindStringSubmatch(instruction); match != nil {
		return "RUN " + path.Base(cmp.Or(match[1], match[2]))
	}
	return strings.ToUpper(keyword.FindString(instruction))
}
