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

	"github.com/lazylayer/lazylayer/fs/writable"
)

// postdating is how far in the future a time must be to count as a marker rather than a wrong clock. Bazel dates its own
// installation ten years ahead, and refuses to run if that changes.
const postdating = 365 * 24 * time.Hour

// ninjaLog holds times in its content, and ninja trusts those over the files' own. Without it, ninja builds again.
const ninjaLog = ".ninja_log"

// ErrTooOld means that an input is dated so close to the start of 1970 that nothing can be older. make takes an earlier
// time for the distant future.
var ErrTooOld = errors.New("no file can be older than that")

// nanosOf limits a time to what 64 bits hold.
func nanosOf(t writable.Time) int64 {
	const limit = math.MaxInt64/int64(time.Second) - 1
	return min(max(t.Seconds, -limit), limit)*int64(time.Second) + int64(t.Nanos)
}

// writtenBefore yields, with their paths, the files that were not written at or after since.
func (t *Tree) writtenBefore(since time.Time) iter.Seq2[string, *writable.Inode] {
	start, horizon := writable.TimeOf(since), time.Now().Add(postdating).Unix()
	return func(yield func(string, *writable.Inode) bool) {
		for path, f := range t.Root.Files() {
			isRecent := start.Compare(f.Modified) <= 0 && f.Modified.Compare(f.Changed) <= 0
			if !isRecent && f.Modified.Seconds < horizon && !yield(path, f) {
				return
			}
		}
	}
}

// Newest returns the latest time, in seconds, of the files that were written before since.
func (t *Tree) Newest(since time.Time) int64 {
	newest := int64(math.MinInt64)
	for _, f := range t.writtenBefore(since) {
		newest = max(newest, f.Modified.Seconds)
	}
	return newest
}

// TracksHeaders reports whether the tree has a compiler's lists of included files, as make, automake and ninja keep them.
func (t *Tree) TracksHeaders() bool {
	for f := range t.Root.Inodes() {
		for _, child := range f.Children {
			if !child.IsDir() && slices.Contains([]string{".d", ".Po", ".Plo", ".ninja_deps"}, path.Ext(child.Name)) {
				return true
			}
		}
	}
	return false
}

// Backdate makes the files that were written before since older than the second before. They stay in the same order of
// age. For a tree from [Scan] it also changes the disk, and keeps known valid.
func (t *Tree) Backdate(since time.Time, before int64, known *Known) error {
	files := maps.Collect(t.writtenBefore(since))
	times, err := earlierTimes(files, before)
	if err != nil {
		return err
	}
	maps.DeleteFunc(files, func(_ string, f *writable.Inode) bool { return times[nanosOf(f.Modified)] == nanosOf(f.Modified) })
	t.remove(func(name string, f *writable.Inode) bool { // first, because this changes the time of a directory
		if path.Base(name) != ninjaLog || files[name] == nil || f.Size == 0 {
			return false
		} else if t.dir != "" {
			err = errors.Join(err, os.Remove(filepath.Join(t.dir, name)))
		}
		delete(files, name)
		return true
	})
	for name, f := range files {
		f.Modified = writable.TimeOf(time.Unix(0, times[nanosOf(f.Modified)]))
		if err == nil && t.dir != "" {
			err = backdateOnDisk(filepath.Join(t.dir, name), f, known)
		}
	}
	return err
}

func backdateOnDisk(path string, f *writable.Inode, known *Known) error {
	var stat unix.Stat_t
	err := errors.Join(setTimes(path, f), unix.Lstat(path, &stat))
	if errors.Is(err, os.ErrNotExist) { // only the lower layer of an overlay has it
		return nil
	} else if err != nil {
		return &os.PathError{Op: "setting the time of", Path: path, Err: err}
	}
	if known != nil {
		if file, isKnown := known.files[stampOf(f)]; isKnown {
			known.add(stampOnDisk(&stat), &writable.Inode{Mode: f.Mode, Extents: file.extents, Used: max(file.used, usedByReading(f))})
		}
	}
	return nil
}

// earlierTimes maps each of the files' times to one before the given second. Each time moves as little as it can, so
// that outputs stay newer than most inputs that have not changed. Times in different seconds stay in different seconds
// if there is room, because some tools compare no more.
func earlierTimes(files map[string]*writable.Inode, before int64) (map[int64]int64, error) {
	times := map[int64]int64{}
	for _, f := range files {
		times[nanosOf(f.Modified)] = nanosOf(f.Modified)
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
