package compat

import (
	"slices"

	"github.com/opencontainers/go-digest"
)

// EqualKeys numbers a cache's records so that those which an import takes for one record have the same number. They have the
// same digest, and a link in common for each input. See TestAssumeRecordsWithACommonLinkForEachInputAreOne.
type EqualKeys struct {
	byLink map[numberedLink][]int
	count  int
}

// KeyLink is one alternative for a record's input. From is a number.
type KeyLink struct {
	From     int
	Selector string
}

type numberedLink struct {
	KeyLink
	to    digest.Digest
	input int
}

// asInputs gives a record without inputs a link by which it is found.
func asInputs(inputs [][]KeyLink) [][]KeyLink {
	if len(inputs) == 0 {
		return [][]KeyLink{{{From: -1}}}
	}
	return inputs
}

// Find returns the number of an equal record that has been added.
func (k *EqualKeys) Find(key digest.Digest, inputs [][]KeyLink) (number int, ok bool) {
	var matches []int
	for i, links := range asInputs(inputs) {
		var linked []int
		for _, l := range links {
			linked = append(linked, k.byLink[numberedLink{l, key, i}]...)
		}
		if i > 0 {
			linked = slices.DeleteFunc(linked, func(number int) bool { return !slices.Contains(matches, number) })
		}
		if matches = linked; len(matches) == 0 {
			return 0, false
		}
	}
	return slices.Min(matches), true
}

// Add returns a record's number.
func (k *EqualKeys) Add(key digest.Digest, inputs [][]KeyLink) int {
	number, ok := k.Find(key, inputs)
	if !ok {
		number, k.count = k.count, k.count+1
	}
	if k.byLink == nil {
		k.byLink = map[numberedLink][]int{}
	}
	for i, links := range asInputs(inputs) {
		for _, l := range links {
			if at := (numberedLink{l, key, i}); !slices.Contains(k.byLink[at], number) {
				k.byLink[at] = append(k.byLink[at], number)
			}
		}
	}
	return number
}
