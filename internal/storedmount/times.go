package storedmount

// This file makes a mount's files older than a changed input, so that a tool that compares times builds them again.

import (
	"errors"
	"iter"
	"maps"
	"math"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// postdating is how far in the future a time must be to count as a marker rather than a wrong clock. Bazel dates its own
// installation ten years ahead, and refuses to run if that changes.
const postdating = 365 * 24 * time.Hour

// ninjaLog holds times in its content, and ninja trusts those over the files' own. Without it, ninja builds again.
const ninjaLog = ".ninja_log"

// ErrTooOld means that an input is dated so close to the start of 1970 that nothing can be older. make takes an earlier
// time for the distant future.
var ErrTooOld = errors.New("no file can be older than that")

// writtenBefore yields, with their paths, the files that were not written at or after since.
func (f *File) writtenBefore(since time.Time) iter.Seq2[string, *File] {
	horizon := time.Now().Add(postdating).UnixNano()
	return func(yield func(string, *File) bool) {
		for name, file := range f.All() {
			isRecent := since.UnixNano() <= file.ModTime && file.ModTime <= file.changeTime
			if !isRecent && file.ModTime < horizon && !yield(name, file) {
				return
			}
		}
	}
}

// Newest returns the latest time, in seconds, of the files that were written before since.
func (f *File) Newest(since time.Time) int64 {
	newest := int64(math.MinInt64)
	for _, file := range f.writtenBefore(since) {
		newest = max(newest, time.Unix(0, file.ModTime).Unix())
	}
	return newest
}

// Backdating describes what to make older.
type Backdating struct {
	// Tree is what a scan has found in Dir. Lower is the tree that the scan had below Dir, or nil.
	Tree, Lower *File
	Dir         string
	// Files that were written at or after Since keep their times.
	Since time.Time
	// Before is the second that all other files must be older than.
	Before int64
	Known  Known
}

// Apply changes the times in Dir and in Lower, and keeps Known valid. The files stay in the same order of age.
func (b Backdating) Apply() error {
	files := maps.Collect(b.Tree.writtenBefore(b.Since))
	times, err := earlierTimes(files, b.Before)
	if err != nil {
		return err
	}
	maps.DeleteFunc(files, func(_ string, f *File) bool { return times[f.ModTime] == f.ModTime })
	for name, f := range files { // first, because this changes the time of a directory
		if f.Name == ninjaLog && f.hasContent() {
			b.Lower.remove(name)
			delete(files, name)
			err = errors.Join(err, os.RemoveAll(filepath.Join(b.Dir, name)))
		}
	}
	for name, f := range files {
		f.ModTime = times[f.ModTime] // the tree shares these files with Lower
		if err == nil && f.changeTime != 0 {
			err = b.setTime(filepath.Join(b.Dir, name), f)
		}
	}
	return err
}

func (b Backdating) setTime(path string, f *File) error {
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, unix.NsecToTimespec(f.ModTime)}
	if err := unix.UtimesNanoAt(unix.AT_FDCWD, path, times, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return &os.PathError{Op: "setting the time of", Path: path, Err: err}
	}
	var stat unix.Stat_t
	if f.local != nil && b.Known[f.local.stamp] != (Place{}) && unix.Lstat(path, &stat) == nil {
		b.Known.add(stampOf(&stat), b.Known[f.local.stamp])
	}
	return nil
}

// remove drops a path from the tree, which may be nil.
func (f *File) remove(name string) {
	if f == nil {
		return
	}
	for dirName, dir := range f.All() {
		if dirName == path.Dir(name) {
			isIt := func(child *File) bool { return child.Name == path.Base(name) }
			dir.Children = slices.DeleteFunc(slices.Clone(dir.Children), isIt)
			return
		}
	}
}

// earlierTimes maps each of the files' times to one before the given second. Each time moves as little as it can, so
// that outputs stay newer than most inputs that have not changed. Times in different seconds stay in different seconds
// if there is room, because some tools compare no more.
func earlierTimes(files map[string]*File, before int64) (map[int64]int64, error) {
	times := map[int64]int64{}
	for _, f := range files {
		times[f.ModTime] = f.ModTime
	}
	latestFirst := slices.Sorted(maps.Keys(times))
	slices.Reverse(latestFirst)
	for _, unit := range []int64{int64(time.Second), 1} {
		bound, previous, fits := max(before, 0)*int64(time.Second)/unit, int64(math.MaxInt64), true
		for _, t := range latestFirst {
			if t/unit != previous {
				bound, previous = min(t/unit, bound-1), t/unit
			}
			times[t] = bound*unit + t%unit
			fits = fits && (times[t] >= 0 || times[t] == t)
		}
		if fits {
			return times, nil
		}
	}
	return nil, ErrTooOld
}
