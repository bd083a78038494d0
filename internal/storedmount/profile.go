package storedmount

// This file tracks which chunks builds have read, so that the next build prefetches them.

import (
	"cmp"
	"math"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

// Reads is what the steps of a lazy mount have read.
type Reads struct {
	// Seen has what [fetch.ReadsSince] reports for each pack.
	Seen map[digest.Digest][]byte
	// Since is the second in which the mount was mounted.
	Since int64
}

// areKnown is false if the steps have opened no stored file. They then say nothing about what other steps read.
func (r Reads) areKnown(packs []*openPack) bool {
	return slices.ContainsFunc(packs, func(p *openPack) bool {
		return slices.ContainsFunc(p.live, func(e liveExtent) bool { return r.waveOf(p, e, fetch.LastWave) != 0 })
	})
}

// waveOf returns how early the steps read an extent, or zero.
func (r Reads) waveOf(p *openPack, e liveExtent, expected byte) byte {
	seen := r.Seen[p.Digest]
	switch {
	case int(e.Chunk) >= len(seen):
		return 0
	case seen[e.Chunk] <= fetch.LastWave:
		return seen[e.Chunk]
	case e.file.Used >= r.Since: // the page cache has hidden the read, but not that the file was opened
		return expected
	}
	return 0
}

// wavesOf returns the wave of each of a pack's chunks in the next build.
func (r Reads) wavesOf(p *openPack, areKnown bool) []byte {
	waves := make([]byte, len(p.chunks))
	expected, err := profiles.Decode(p.Profile, len(p.chunks))
	if err != nil {
		expected = slices.Clone(waves)
	}
	for _, e := range p.live {
		wave := expected[e.Chunk]
		if areKnown && r.Seen[p.Digest] != nil {
			wave = r.waveOf(p, e, wave)
		}
		waves[e.Chunk] = max(waves[e.Chunk], wave)
	}
	return waves
}

// maxGuessedBytes limits how much the next build prefetches only because this build wrote it.
const maxGuessedBytes = 16 << 20

// largeFile is the size above which a file is not prefetched on a guess. If such a file is read, read-ahead fetches
// it in few requests.
const largeFile = 1 << 20

// SmallFileChunks returns, for each pack, the waves with which to prefetch the files that are not large. The packs have
// the smallest files first, and the plan ends after half a second of a gigabit link.
func (t *Tree) SmallFileChunks(chunks [][]index.Chunk) [][]byte {
	waves := make([][]byte, len(chunks))
	for i := range chunks {
		waves[i] = make([]byte, len(chunks[i]))
	}
	for f := range t.Root.Inodes() {
		for _, e := range f.Extents {
			if isStored(e) && f.Size <= largeFile {
				waves[e.Pack][e.Chunk] = fetch.LastWave
			}
		}
	}
	room := 64 << 20
	for pack, own := range waves {
		for i, wave := range own {
			if wave != 0 {
				room -= int(chunks[pack][i].BlobLength)
			}
			if room < 0 {
				own[i] = 0
			}
		}
	}
	return waves
}

type localFile struct {
	path string
	*writable.Inode
}

// sortForReading orders a new pack so that a few requests fetch what a build needs first. Small files come
// first, because tools read small files, such as indexes, before large ones. Among files of similar size, those
// that were read after they were written come first.
func sortForReading(files []localFile) {
	sizeClass := func(f localFile) int {
		class, _ := slices.BinarySearch([]int64{4 << 10, 64 << 10, largeFile}, f.Size)
		return class
	}
	firstRead := func(f localFile) writable.Time {
		if f.Accessed.Compare(f.Modified) > 0 {
			return f.Accessed
		}
		return writable.Time{Seconds: math.MaxInt64}
	}
	slices.SortStableFunc(files, func(a, b localFile) int {
		return cmp.Or(cmp.Compare(sizeClass(a), sizeClass(b)), firstRead(a).Compare(firstRead(b)))
	})
}
