package writable

import (
	"slices"
	"sort"
)

// Local is the Pack of an extent that no pack holds.
const Local = -1

// Extent says where a range of a file's bytes is.
type Extent struct {
	// Offset and Size give the range in the file.
	Offset, Size int64
	// At is where the bytes start in their chunk, or in the local file.
	At          int64
	Pack, Chunk int32
}

// End returns the offset in the file after the extent's last byte.
func (e Extent) End() int64 { return e.Offset + e.Size }

// clip returns the part of e between two offsets in the file. Its Size is not positive if there is none.
func (e Extent) clip(start, end int64) Extent {
	start, end = max(start, e.Offset), min(end, e.End())
	e.Offset, e.Size, e.At = start, end-start, e.At+start-e.Offset
	return e
}

// overlapping returns the positions in f.Extents of the extents with bytes between two offsets.
func (f *Inode) overlapping(start, end int64) (first, last int) {
	first = sort.Search(len(f.Extents), func(i int) bool { return f.Extents[i].End() > start })
	last = first + sort.Search(len(f.Extents)-first, func(i int) bool { return f.Extents[first+i].Offset >= end })
	return first, last
}

// between returns the extents between two offsets, cut to that range.
func (f *Inode) between(start, end int64) []Extent {
	if start >= end {
		return nil
	}
	first, last := f.overlapping(start, end)
	found := slices.Clone(f.Extents[first:last])
	for i := range found {
		found[i] = found[i].clip(start, end)
	}
	return found
}

// punch makes a range a hole, and returns what was there.
func (f *Inode) punch(start, end int64) (removed []Extent) {
	removed = f.between(start, end)
	if len(removed) == 0 {
		return nil
	}
	first, last := f.overlapping(start, end)
	head, tail := f.Extents[first], f.Extents[last-1]
	kept := []Extent{head.clip(head.Offset, start), tail.clip(end, tail.End())}
	kept = slices.DeleteFunc(kept, func(e Extent) bool { return e.Size <= 0 })
	f.Extents = slices.Replace(f.Extents, first, last, kept...)
	return removed
}

// fill puts a local extent into a hole.
func (f *Inode) fill(e Extent) {
	at, _ := f.overlapping(e.Offset, e.End())
	if at > 0 {
		before := &f.Extents[at-1]
		if before.Pack == Local && before.End() == e.Offset && before.At+before.Size == e.At {
			before.Size += e.Size
			return
		}
	}
	f.Extents = slices.Insert(f.Extents, at, e)
}

// blockSize is the unit in which a disk allocates, and so the size of the smallest hole.
const blockSize = 4096

// blocks yields the runs of whole blocks that hold data, from the given offset on. Runs may touch, but do not overlap.
func (f *Inode) blocks(from int64, yield func(start, end int64) bool) {
	covered := from / blockSize * blockSize
	first, _ := f.overlapping(covered, covered)
	for _, e := range f.Extents[first:] {
		start, end := max(e.Offset/blockSize*blockSize, covered), (e.End()+blockSize-1)/blockSize*blockSize
		if start < end && !yield(start, end) {
			return
		}
		covered = end
	}
}

// allocated returns the bytes that the content would take on a disk.
func (f *Inode) allocated() (size int64) {
	f.blocks(0, func(start, end int64) bool {
		size += end - start
		return true
	})
	return size
}

// nextData returns the first offset, from the given one on, that is not in a hole. It returns the size if there is none.
func (f *Inode) nextData(from int64) int64 {
	found := f.Size
	f.blocks(from, func(start, _ int64) bool {
		found = max(start, from)
		return false
	})
	return found
}

// nextHole returns the first offset, from the given one on, that is in a hole or at the end.
func (f *Inode) nextHole(from int64) int64 {
	f.blocks(from, func(start, end int64) bool {
		if start > from {
			return false
		}
		from = end
		return true
	})
	return min(from, f.Size)
}
