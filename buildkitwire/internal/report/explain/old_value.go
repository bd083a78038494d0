package explain

// When several variables may have changed, a step's old key can still prove which one did: put a nearby value in place
// of one variable, and see whether the key comes out as before. That finds version bumps, counters and switches.
// The value that is found is never shown.

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/lazylayer/lazylayer/internal/steplist"
)

// maxTries keeps the search to some tens of milliseconds.
const maxTries = 2000

// findOldValue returns the variable whose change alone accounts for the difference from oldKey.
func (s *step) findOldValue(oldKey steplist.Hash, possible []variable) (_ variable, ok bool) {
	if s.kind != steplist.Run {
		return variable{}, false
	}
	trial := definitionOf(s.vertex).CloneVT()
	meta := trial.GetExec().GetMeta()
	environment := meta.GetEnv()
	for _, v := range possible {
		position := slices.IndexFunc(environment, func(entry string) bool { return strings.HasPrefix(entry, v.name+"=") })
		if position < 0 {
			continue
		}
		value, derived := environment[position][len(v.name)+1:], s.derivedFrom(v.name)
		others := valuesNear(value)
		for _, other := range others[:min(len(others), maxTries/len(possible))] {
			meta.Env = slices.Clone(environment)
			for i, entry := range environment {
				if name, text, _ := strings.Cut(entry, "="); i == position {
					meta.Env[i] = name + "=" + other
				} else if derived[name] && value != "" {
					meta.Env[i] = name + "=" + strings.ReplaceAll(text, value, other)
				}
			}
			if s.keyWith(trial) == oldKey {
				return v, true
			}
		}
	}
	return variable{}, false
}

// derivedFrom returns the variables whose definitions use the named one, directly or not.
func (s *step) derivedFrom(name string) map[string]bool {
	derived := map[string]bool{name: true}
	for _, defined := range slices.Backward(s.scope().definitions) {
		if slices.ContainsFunc(referencesIn(defined.value), func(used string) bool { return derived[used] }) {
			derived[defined.name] = true
		}
	}
	return derived
}

var (
	number    = regexp.MustCompile(`\d+`)
	opposites = [][2]string{{"true", "false"}, {"on", "off"}, {"yes", "no"}, {"debug", "release"}, {"development", "production"}}
)

// valuesNear returns likely earlier values, the likeliest first.
func valuesNear(value string) []string {
	values := []string{""}
	for _, pair := range opposites {
		if i := slices.Index(pair[:], value); i >= 0 {
			values = append(values, pair[1-i])
		}
	}
	numbers := number.FindAllStringIndex(value, -1)
	if len(numbers) > 4 { // a hash or a time, and not a version
		return values
	}
	// plus adds to one number, and keeps its leading zeros.
	plus := func(text string, span []int, amount int) (string, bool) {
		n, err := strconv.Atoi(text[span[0]:span[1]])
		digits := strconv.Itoa(n + amount)
		if text[span[0]] == '0' {
			digits = strings.Repeat("0", max(span[1]-span[0]-len(digits), 0)) + digits
		}
		return text[:span[0]] + digits + text[span[1]:], err == nil && n+amount >= 0
	}
	for distance := 1; distance <= 50; distance++ {
		for i, span := range numbers {
			for _, amount := range []int{-distance, distance} {
				if other, ok := plus(value, span, amount); ok {
					values = append(values, other)
				}
			}
			if i > 0 { // 1.3.0 often follows 1.2.7
				raised, _ := plus(value, span, distance)
				if other, ok := plus(raised, numbers[i-1], -1); ok {
					values = append(values, other)
				}
			}
		}
	}
	return values
}
