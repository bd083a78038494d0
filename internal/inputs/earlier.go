package inputs

// This file finds the times that a step may see in place of those of a new checkout.

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// buildScript is the usual name of a cargo package's build script.
const buildScript = "build.rs"

// Earlier is a time that an unchanged file can be given.
type Earlier struct {
	Time      int64
	IsRegular bool
	// IsOnlyName is set if the file is known to have no hard link that the step can see.
	IsOnlyName bool
}

// Times has earlier times by absolute path.
type Times map[string]Earlier

// CountFiles counts the regular files.
func (t Times) CountFiles() (count int) {
	for _, earlier := range t {
		if earlier.IsRegular {
			count++
		}
	}
	return count
}

// Shared returns the times that suit both t and other.
func (t Times) Shared(other Times) Times {
	shared := Times{}
	for name, earlier := range t {
		if second, ok := other[name]; ok {
			earlier.Time = max(earlier.Time, second.Time)
			shared[name] = earlier
		}
	}
	return shared
}

type laterFile struct {
	*File
	path     string
	recorded int64
}

// noteUnchanged leaves out git's files. They are many, and a tool that watches HEAD means the commit behind it.
func (c *comparison) noteUnchanged(filePath []byte, f *File, old entry) {
	recorded := max(old.time, old.overwritten)
	if old.content != 0 && f.Time > recorded && !isInGit(string(filePath)) {
		c.later = append(c.later, laterFile{f, string(filePath), recorded})
	}
}

// HasLaterFiles reports whether an unchanged regular file is dated later than in the record.
func (c Changes) HasLaterFiles() bool {
	for _, f := range c.later {
		if f.Type == unix.S_IFREG {
			return true
		}
	}
	return false
}

// EarlierTimes returns the times that the step may see, or else why it may see none. Call it after AddStep.
func (r *Record) EarlierTimes(changes Changes, isForCargo bool) (_ Times, whyNone string) {
	whyNone, earliest := changes.doubts[doubtOfAll], r.doubted[doubtOfAll]
	if !isForCargo {
		whyNone, earliest = cmp.Or(changes.doubts[doubtOfMake], whyNone), max(earliest, r.doubted[doubtOfMake])
	}
	if whyNone != "" {
		return nil, whyNone
	}
	times := Times{}
	for _, f := range changes.later {
		second := max(f.recorded, earliest)
		if f.Name == buildScript {
			second = max(second, r.doubted[doubtOfMake], r.doubted[doubtOfBuildScripts])
		}
		if second < f.Time {
			times[f.path] = Earlier{second, f.Type == unix.S_IFREG, f.isOnlyName}
		}
	}
	return times, ""
}

// NoteOverwritten finds the recorded files that a step has replaced in one of its mounts, whose upper directory is given.
// The step's outputs may be made from what it put there, so such a file never again gets a time before end.
func (r *Record) NoteOverwritten(view View, mount int, upper string, end int64) (isChanged bool, _ error) {
	at := view.mounts[mount]
	top := filepath.Join(upper, at.selected)
	err := filepath.WalkDir(top, func(name string, found fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		filePath := path.Join(at.dest, name[len(top):])
		pathHash := hashOfPath([]byte(filePath))
		e, isRecorded := r.entries[pathHash]
		if !found.IsDir() && e.content != 0 {
			e.overwritten, isChanged = end, true
			r.entries[pathHash] = e
		} else if found.IsDir() && !isRecorded {
			if _, seen := resolve(view.root, filePath); seen == nil {
				return fs.SkipDir
			}
		}
		return nil
	})
	if errors.Is(err, os.ErrNotExist) { // the step has written nothing below the selector
		err = nil
	}
	return isChanged, err
}
