// Package printable keeps text from a layer, a registry or a build from acting on a terminal.
package printable

import (
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Text escapes every character that is not printable, as a Go string literal would.
func Text(text string) string {
	var safe strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if unicode.IsPrint(r) && r != utf8.RuneError {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteToASCII(text[:size]), `"`))
		}
		text = text[size:]
	}
	return safe.String()
}

// Short is like Text, and also cuts a long name so that a row of a table stays on one line.
func Short(name string) string {
	const maxLength = 70
	if runes := []rune(name); len(runes) > maxLength {
		name = string(runes[:maxLength-3]) + "..."
	}
	return Text(name)
}
