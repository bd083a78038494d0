package storedmount

// Creating a file through FUSE takes several round trips. If every build creates most of a mount anew, as npm ci does,
// it is quicker to extract the mount first.

import (
	"slices"
	"time"
)

// These are rough costs on a small virtual machine with a gigabit link.
const (
	lazyCreation   = 120 * time.Microsecond // beyond what a disk takes
	extractedName  = 40 * time.Microsecond
	downloadedByte = 8 * time.Nanosecond
	extractedByte  = time.Nanosecond
	// leastGain keeps small mounts lazy, since only a lazy mount keeps its inode numbers.
	leastGain = 100 * time.Millisecond
)

// CountCreated counts the files that steps have created since a time. In a lazy mount, it counts those with nothing stored.
func (t *Tree) CountCreated(since time.Time) (count int) {
	if t.dir != "" {
		for _, birth := range t.births {
			if birth >= since.UnixNano() {
				count++
			}
		}
		return count
	}
	for f := range t.Root.Inodes() {
		if len(f.Extents) > 0 && !slices.ContainsFunc(f.Extents, isStored) {
			count++
		}
	}
	return count
}

// NoteCreated sets Churn, for a build that started from earlier and created that many files.
func (s *Stored) NoteCreated(count int, earlier Stored) {
	extraction := time.Duration(s.Files)*extractedName + time.Duration(s.Size)*extractedByte
	for _, pack := range s.Packs {
		extraction += time.Duration(pack.Size) * downloadedByte
	}
	if time.Duration(count)*lazyCreation > extraction+leastGain {
		s.Churn = min(max(earlier.Churn, 0)+1, steadyChurn)
	}
}

// steadyChurn tells a habit from one large change, such as an upgrade of all dependencies.
const steadyChurn = 2

// IsQuickerExtracted reports whether the next build will probably create so many files that extraction pays.
func (s Stored) IsQuickerExtracted() bool { return s.Churn >= steadyChurn }
