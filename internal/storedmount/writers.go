package storedmount

import (
	"slices"

	"github.com/lazylayer/lazylayer/internal/steplist"
)

const maxWriters = 512

// Writers has a mark for each step whose writes a mount has, the latest first. It is nil for a mount from before they were
// noted, which is taken to have those of every step.
type Writers []steplist.Hash

// Count returns how many of the marks the mount has.
func (w Writers) Count(marks ...steplist.Hash) (count int) {
	for _, mark := range marks {
		if w == nil || slices.Contains(w, mark) {
			count++
		}
	}
	return count
}

// With returns the writers with the given ones first.
func (w Writers) With(marks ...steplist.Hash) Writers {
	if w == nil {
		return nil
	}
	all := Writers{}
	for _, mark := range slices.Concat(marks, w) {
		if len(all) < maxWriters && !slices.Contains(all, mark) {
			all = append(all, mark)
		}
	}
	return all
}

// Covers reports whether s is a later copy of the same mount, with the writes of all of other's steps.
func (s Stored) Covers(other Stored) bool {
	return s.Name == other.Name && !s.Used.Before(other.Used) && s.Writers != nil && other.Writers != nil &&
		s.Writers.Count(other.Writers...) == len(other.Writers)
}
