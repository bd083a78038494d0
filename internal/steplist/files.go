package steplist

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"path"
	"slices"
)

// ListedFile is a file that a step copies or mounts.
type ListedFile struct {
	Path string
	// Mode has the type and the permission bits of stat(2).
	Mode uint16
	// Checksum is BuildKit's checksum of the file, which covers its mode too. It is empty for a directory.
	Checksum string
}

// entry stands for one file. It holds a hash of the directory's path, a hash of the file's path, a hash of the
// checksum, and the mode.
type entry [16]byte

const (
	pathOffset     = 3
	checksumOffset = 8
	modeOffset     = 14
)

func entryOf(file ListedFile) (e entry) {
	hashInto := func(field []byte, text string) {
		sum := sha256.Sum256([]byte(text))
		copy(field, sum[:])
	}
	hashInto(e[:pathOffset], path.Dir(file.Path))
	hashInto(e[pathOffset:checksumOffset], file.Path)
	hashInto(e[checksumOffset:modeOffset], file.Checksum)
	binary.BigEndian.PutUint16(e[modeOffset:], file.Mode)
	return e
}

func (e entry) dir() [pathOffset]byte      { return [pathOffset]byte(e[:]) }
func (e entry) path() [checksumOffset]byte { return [checksumOffset]byte(e[:]) }
func (e entry) mode() uint16               { return binary.BigEndian.Uint16(e[modeOffset:]) }

// isInSample keeps every file for table 0, one file in 8 for table 1, and one in 64 for table 2.
func (e entry) isInSample(table int) bool { return e[checksumOffset-1]%(1<<(3*table)) == 0 }

// maxEntries is the number of files up to which a plain list is no larger than the tables.
const maxEntries = 256

// tableCells has the size of each table. The first table recovers about 45 changed files. The others cover only a
// sample of the files, so they still yield examples when many more have changed.
var tableCells = []int{120, 48, 48}

// Files lets a later build find out which files have changed. Its size is bounded, and it holds no file names.
type Files struct {
	// Entries has an entry for each file. It is used for small sets, and Tables for all others.
	Entries []byte   `json:"entries,omitempty"`
	Tables  [][]byte `json:"tables,omitempty"`
}

// FilesOf summarizes a set of files.
func FilesOf(files []ListedFile) *Files {
	entries, summary := make([]entry, len(files)), &Files{}
	for i, file := range files {
		entries[i] = entryOf(file)
	}
	if len(files) <= maxEntries {
		for _, e := range entries {
			summary.Entries = append(summary.Entries, e[:]...)
		}
		return summary
	}
	for i, cells := range tableCells {
		t := make(table, cells*cellSize)
		for _, e := range entries {
			if e.isInSample(i) {
				t.add(e, 1)
			}
		}
		summary.Tables = append(summary.Tables, t)
	}
	return summary
}

func (f *Files) size() (bytes int) {
	for _, t := range f.Tables {
		bytes += len(t)
	}
	return bytes + len(f.Entries)
}

func (f *Files) isValid() bool {
	hasSize := func(t []byte, cells int) bool { return len(t) == cells*cellSize }
	return len(f.Entries)%len(entry{}) == 0 && (f.Tables == nil || slices.EqualFunc(f.Tables, tableCells, hasSize))
}

// Difference says how a set of files differs from an earlier one.
type Difference struct {
	// Changes lists the files that are new or changed, sorted by path.
	Changes []Change
	// Removed counts the files that have gone, by directory. The key is "" for directories that have gone too.
	Removed map[string]int
	// IsPartial is set if too many files differ. Changes then has only examples, and none is known to be new.
	IsPartial bool
}

// Change is a file that is new or has changed.
type Change struct {
	ListedFile
	IsNew bool
	// OldMode is the mode that the file had, or 0 if that is not known.
	OldMode uint16
	old     entry
}

// HadChecksum reports whether the file's checksum used to be the given one.
func (c Change) HadChecksum(checksum string) bool {
	return entryOf(ListedFile{c.Path, c.OldMode, checksum}) == c.old
}

// Compare finds out how files differ from the set that f summarizes.
func (f *Files) Compare(files []ListedFile) Difference {
	now, dirs := make(map[entry]ListedFile, len(files)), map[[pathOffset]byte]string{}
	for _, file := range files {
		e := entryOf(file)
		if known, ok := dirs[e.dir()]; ok && known != path.Dir(file.Path) {
			dirs[e.dir()] = "" // two directories share this short hash, so name neither
		} else {
			dirs[e.dir()] = path.Dir(file.Path)
		}
		now[e] = file
	}
	onlyOld, onlyNow, isComplete := f.subtract(now)
	oldByPath := map[[checksumOffset]byte]entry{}
	for _, e := range onlyOld {
		oldByPath[e.path()] = e
	}
	difference := Difference{Removed: map[string]int{}, IsPartial: !isComplete}
	for _, e := range onlyNow {
		old, existed := oldByPath[e.path()]
		if file, ok := now[e]; ok { // a forged table can yield any entry
			difference.Changes = append(difference.Changes, Change{file, isComplete && !existed, old.mode(), old})
			delete(now, e) // two tables can yield the same entry
		}
		delete(oldByPath, e.path())
	}
	slices.SortFunc(difference.Changes, func(a, b Change) int { return cmp.Compare(a.Path, b.Path) })
	for _, e := range oldByPath {
		if isComplete {
			difference.Removed[dirs[e.dir()]]++
		}
	}
	return difference
}

// subtract returns the entries that only one of the two sets has.
func (f *Files) subtract(now map[entry]ListedFile) (onlyOld, onlyNow []entry, isComplete bool) {
	if f.Tables == nil {
		old := map[entry]bool{}
		for encoded := range slices.Chunk(f.Entries, len(entry{})) {
			old[entry(encoded)] = true
			if _, ok := now[entry(encoded)]; !ok {
				onlyOld = append(onlyOld, entry(encoded))
			}
		}
		for e := range now {
			if !old[e] {
				onlyNow = append(onlyNow, e)
			}
		}
		return onlyOld, onlyNow, true
	}
	for i, stored := range f.Tables {
		t := table(slices.Clone(stored))
		for e := range now {
			if e.isInSample(i) {
				t.add(e, -1)
			}
		}
		added, subtracted, isEmptied := t.recoverEntries()
		onlyOld, onlyNow = append(onlyOld, added...), append(onlyNow, subtracted...)
		if isEmptied {
			return onlyOld, onlyNow, i == 0
		}
	}
	return onlyOld, onlyNow, false
}
