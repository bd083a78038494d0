package cachemounts

import (
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

// patterns is a list of patterns for mount IDs or targets, in which * matches any text.
type patterns []*regexp.Regexp

func itemsOf(list string) (items []string) {
	isSeparator := func(r rune) bool { return strings.ContainsRune(";,\n", r) }
	for item := range strings.FieldsFuncSeq(strings.ToValidUTF8(list, "*"), isSeparator) {
		if trimmed := strings.TrimSpace(item); trimmed != "" {
			items = append(items, trimmed)
		}
	}
	return items
}

func expressionOf(item string) string {
	return strings.ReplaceAll(regexp.QuoteMeta(path.Clean(item)), `\*`, `.*`)
}

func parsePatterns(list string) (all patterns) {
	for _, item := range itemsOf(list) {
		all = append(all, regexp.MustCompile(`(?s)^`+expressionOf(item)+`$`))
	}
	return all
}

func (all patterns) matchAny(names ...string) bool {
	return slices.ContainsFunc(all, func(p *regexp.Regexp) bool {
		return slices.ContainsFunc(names, func(name string) bool { return p.MatchString(path.Clean(name)) })
	})
}

// match reports whether a pattern matches BuildKit's ID for a mount, or the ID as the user typed it. The Dockerfile
// frontend prefixes the typed ID with a namespace, usually empty, and a slash.
func (all patterns) match(id string) bool {
	_, typed, _ := strings.Cut(id, "/")
	return all.matchAny(id, typed)
}

// exclusion lists the mounts never to export. It reads its list in every way that the user may have meant.
type exclusion struct {
	patterns patterns
	hasPaths bool
}

func parseExclusion(list string) (e exclusion) {
	isBetweenWords := func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune("\"'[]\ufeff", r) }
	for _, item := range itemsOf(list) {
		for _, word := range append(strings.FieldsFunc(item, isBetweenWords), item) {
			expression := expressionOf(word)
			for _, home := range []string{"~/", "$HOME/", "${HOME}/"} {
				if rest, isInHome := strings.CutPrefix(word, home); isInHome {
					expression = ".*/" + expressionOf(rest)
				}
			}
			if strings.Contains(word, "/") {
				expression, e.hasPaths = expression+"(/.*)?", true
			}
			e.patterns = append(e.patterns, regexp.MustCompile(`(?is)^`+expression+`$`))
		}
	}
	return e
}

// match reports whether a mount is excluded by its ID or by one of its targets. A mount that an earlier release stored
// has no known targets, so any path may be its own, unless its ID is a path.
func (e exclusion) match(id string, targets []string) bool {
	if e.hasPaths && len(targets) == 0 && !strings.Contains(id, "//") {
		return true
	}
	names := append([]string{id}, targets...)
	for i := range len(id) { // a namespace can hold slashes too
		if id[i] == '/' && (i < 2 || !strings.HasPrefix(id, "//")) {
			names = append(names, id[i+1:])
		}
	}
	return e.patterns.matchAny(names...)
}
