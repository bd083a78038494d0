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
}

type entry struct {
	source  Source // zero for anything but a regular file
	content uint64
	// time is the earliest time that the file has had with this content. It is set only with content.
	time int64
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
}

type update struct {
	pathHash uint64
	entry
	// apparentTime is the oldest time that a tool finds at the path. It is Never for an unchanged file.
	apparentTime int64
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
		if f.Type == unix.S_IFREG || f.content != 0 {
			c.visit(filePath, f, mount)
		}
		c.visitChildren(filePath, f, mount)
	}
}

func (c *comparison) visit(filePath []byte, f *File, mount *Source) {
	hash := fnv.New64a()
	_, _ = hash.Write(filePath) // never fails
	now := update{hash.Sum64() >> (64 - pathHashBits), entry{content: f.content}, Never}
	c.visible = append(c.visible, now.pathHash)
	old := c.record.entries[now.pathHash]
	if f.Type == unix.S_IFREG {
		now.source = c.rename(Source{f.Layer, mount.Stack, mount.Place})
		if now.source.matches(c.rename(old.source)) {
			return
		} else if f.content != 0 {
			now.time = f.Time
		}
	}
	if f.content == 0 || f.content != old.content || now.time < old.time {
		now.apparentTime = c.apparentTime(string(filePath), f)
	} else {
		now.time = old.time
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
// newest. A changed file that is not later than that is left out, so that it still counts as changed in the next build.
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
		if (u.apparentTime == Never || u.apparentTime > newest) && len(r.entries) < maxEntries {
			r.entries[u.pathHash] = u.entry
		}
	}
	return len(changes.updates) > 0
}
