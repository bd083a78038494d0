package inputs

import (
	"cmp"
	"hash/fnv"
	"maps"
	"math"
	"path"

	"golang.org/x/sys/unix"
)

const (
	// maxEntries limits a record. A file that it lacks counts as changed.
	maxEntries = 1 << 20
	// maxAbsentEntries is how many files a record keeps that the latest step could not see. Other steps may see them.
	maxAbsentEntries = 50_000
	pathHashBits     = 48
)

// Record describes the inputs that a cache mount is consistent with: whatever the mount holds that was made from
// another version of such a file is older than the file. The zero Record is empty.
type Record struct {
	entries map[uint64]entry // by the hash of the path
	// commands are those of the last build's steps, sorted.
	commands []Command
	// doubted has, for each kind of doubt, when the latest build with that doubt began.
	doubted [doubtKinds]int64

	build build // not encoded
}

type entry struct {
	source  Source // zero for anything but a regular file
	content uint64
	// time is the earliest time that the file has had with this content, and at which it was newer than the mount.
	// It is set only with content.
	time int64
	// overwritten is when the latest step ended that put something else at the path, or zero.
	overwritten int64
}

// Source says where a regular file came from.
type Source struct {
	// Layer names the layer that holds the file, if that is known. Stack names all layers of the file's mount.
	Layer, Stack string
	// Place is a hash of where the mount is, and of which part of the layers it shows.
	Place string
}

// matches reports whether two files with one path are certainly the same.
func (s Source) matches(other Source) bool {
	return s.Place == other.Place && (s.Layer != "" && s.Layer == other.Layer || s.Stack != "" && s.Stack == other.Stack)
}

// Renamer replaces the names of snapshots with digests that other daemons know too, where a snapshot has one by now.
type Renamer func(Source) Source

func (rename Renamer) memoized() Renamer {
	known := map[Source]Source{}
	return func(s Source) Source {
		if _, ok := known[s]; !ok {
			known[s] = rename(s)
		}
		return known[s]
	}
}

// Never is later than any file's time.
const Never = math.MaxInt64

// Changes are the differences between a View and a Record.
type Changes struct {
	// Oldest is the time of the oldest changed file, or Never, and OldestPath is that file.
	Oldest     int64
	OldestPath string

	visible []uint64
	updates []update
	// later has the unchanged files that are dated later than in the record.
	later []laterFile
	// doubts has a reason for each kind of doubt that the changes raise.
	doubts [doubtKinds]string
	// header is the path of a C header that has changed, if any has.
	header string
}

type update struct {
	pathHash uint64
	entry
	// apparentTime is the oldest time that a tool finds at the path. It is Never for an unchanged file.
	apparentTime int64
	isRegular    bool
}

type comparison struct {
	Changes
	record *Record
	root   *File
	rename Renamer
}

// Compare finds the files in view that differ from the record.
func (r *Record) Compare(view View, rename Renamer) Changes {
	c := comparison{Changes{Oldest: Never}, r, view.root, rename.memoized()}
	if view.root != nil {
		c.visitChildren(make([]byte, 0, unix.PathMax), view.root, view.root.mount)
	}
	return c.Changes
}

func (c *comparison) visitChildren(dirPath []byte, dir *File, mount *Source) {
	for _, f := range dir.children {
		filePath, mount := append(append(dirPath, '/'), f.Name...), cmp.Or(f.mount, mount)
		if f.isTracked() {
			c.visit(filePath, f, mount)
		}
		c.visitChildren(filePath, f, mount)
	}
}

// isTracked is false for devices and pipes, and for mounts without layers.
func (f *File) isTracked() bool { return f.Type == unix.S_IFREG || f.content != 0 }

func hashOfPath(filePath []byte) uint64 {
	hash := fnv.New64a()
	_, _ = hash.Write(filePath) // never fails
	return hash.Sum64() >> (64 - pathHashBits)
}

func (c *comparison) visit(filePath []byte, f *File, mount *Source) {
	now := update{hashOfPath(filePath), entry{content: f.content}, Never, f.Type == unix.S_IFREG}
	c.visible = append(c.visible, now.pathHash)
	old := c.record.entries[now.pathHash]
	isOlder := now.isRegular && old.content != 0 && f.Time < old.time
	if now.isRegular {
		now.source = c.rename(Source{f.Layer, mount.Stack, mount.Place})
		if !isOlder && now.source.matches(c.rename(old.source)) {
			c.noteUnchanged(filePath, f, old)
			return
		}
	}
	if f.content != 0 {
		now.time = f.Time
	}
	switch {
	case f.content == 0 || f.content != old.content:
		now.apparentTime = c.apparentTime(string(filePath), f)
		c.noteChanged(string(filePath), f, old)
	case isOlder:
		now.apparentTime = f.Time
	case now.isRegular || old.time != 0: // version 1 has times only for regular files
		now.time, now.overwritten = old.time, old.overwritten
		c.noteUnchanged(filePath, f, old)
	}
	if now.apparentTime < c.Oldest {
		c.Oldest, c.OldestPath = now.apparentTime, string(filePath)
	}
	if now.entry != old || now.apparentTime != Never {
		c.updates = append(c.updates, now)
	}
}

// apparentTime returns the time of f. Tools look through a symlink, so its target's times count too.
func (c *comparison) apparentTime(filePath string, f *File) int64 {
	if f.Type != unix.S_IFLNK {
		return f.comparedTime()
	}
	target := f.Target
	if !path.IsAbs(target) {
		target = path.Dir(filePath) + "/" + target
	}
	_, found := resolve(c.root, target)
	return min(f.comparedTime(), found.oldestTime())
}

// comparedTime ignores what is not a regular file and has no real time, such as a WORKDIR under SOURCE_DATE_EPOCH=0.
func (f *File) comparedTime() int64 {
	if f.Type != unix.S_IFREG && f.Time <= 0 {
		return Never - 1
	}
	return f.Time
}

func (f *File) oldestTime() int64 {
	if f == nil {
		return Never
	}
	oldest := f.comparedTime()
	for _, child := range f.children {
		oldest = min(oldest, child.oldestTime())
	}
	return oldest
}

// Update adds the changes to the record, and reports whether there were any. The mount must hold nothing later than
// newest. A changed file that is not later than that still counts as changed in the next build, unless it is by then.
func (r *Record) Update(changes Changes, newest int64) bool {
	if r.entries == nil {
		r.entries = make(map[uint64]entry, len(changes.updates))
	}
	if len(r.entries) > len(changes.visible)+maxAbsentEntries {
		visible := make(map[uint64]bool, len(changes.visible))
		for _, pathHash := range changes.visible {
			visible[pathHash] = true
		}
		maps.DeleteFunc(r.entries, func(pathHash uint64, _ entry) bool { return !visible[pathHash] })
	}
	for _, u := range changes.updates {
		delete(r.entries, u.pathHash)
		isConsistent := u.apparentTime == Never || u.apparentTime > newest
		if !isConsistent && u.isRegular && u.content != 0 && newest != Never {
			u.time, isConsistent = newest+1, true
		}
		if isConsistent && len(r.entries) < maxEntries {
			r.entries[u.pathHash] = u.entry
		}
	}
	return len(changes.updates) > 0
}
