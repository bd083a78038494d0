package storedmount

// This file tracks which files builds have used, so that the next build prefetches them and trimming drops the
// others first.

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

const (
	// maxGuessedBytes limits how much the next build prefetches only because this build wrote it.
	maxGuessedBytes = 512 << 20
	// largeFile is the size above which a file is not prefetched on a guess. If such a file is read, read-ahead
	// fetches it in few requests.
	largeFile = 1 << 20
)

// fileWaves has the wave of each chunk of each file. Files that were not read are left out.
type fileWaves map[*File][]byte

func chunksIn(size int64) int { return int((size + index.ChunkSize - 1) / index.ChunkSize) }

// wavesOf returns the files' waves, from each pack's recorded reads or else from the profile stored with the
// pack. It also gives each file that was read from its pack the access time that relatime would have set.
func wavesOf(files []*File, packs openPacks, recorded map[digest.Digest][]byte, readAt time.Time) fileWaves {
	isWave := func(seen byte) bool { return 0 < seen && seen <= fetch.LastWave }
	anyWasRead := slices.ContainsFunc(packs, func(p *openPack) bool { return slices.ContainsFunc(recorded[p.Digest], isWave) })
	byPack, isRecorded := map[digest.Digest][]byte{}, map[digest.Digest]bool{}
	for _, p := range packs {
		waveOf, err := profiles.Decode(p.Profile, len(p.index.Chunks))
		if err != nil {
			waveOf = make([]byte, len(p.index.Chunks))
		}
		if seen := recorded[p.Digest]; anyWasRead && len(seen) == len(waveOf) {
			waveOf, isRecorded[p.Digest] = profiles.OfMount(seen, waveOf), true
		}
		byPack[p.Digest] = waveOf
	}
	all := fileWaves{}
	for _, f := range files {
		waveOf := byPack[f.Place.Pack]
		if waveOf == nil {
			continue
		}
		entry := &packs.find(f.Place.Pack).index.Entries[f.Place.Number]
		if own := waveOf[entry.FirstChunk:entry.EndChunk]; len(own) == chunksIn(f.Size) && slices.Max(own) > 0 {
			all[f] = own
			isStale := f.AccessTime <= f.ModTime || readAt.Sub(time.Unix(0, f.AccessTime)) > 24*time.Hour
			if isRecorded[f.Place.Pack] && f.local == nil && isStale {
				f.AccessTime = readAt.UnixNano()
			}
		}
	}
	return all
}

// guess predicts that the next build will read the files on disk that were most recently written or read. It
// applies only to files without a recorded read.
func (all fileWaves) guess(files []*File, since time.Time) {
	files = slices.DeleteFunc(slices.Clone(files), func(f *File) bool {
		return f.local == nil || all[f] != nil || time.Unix(0, max(f.changeTime, f.AccessTime)).Before(since)
	})
	lastUse := func(f *File) int64 { return max(f.changeTime, f.AccessTime) }
	slices.SortStableFunc(files, func(a, b *File) int { return cmp.Compare(lastUse(b), lastUse(a)) })
	room := int64(maxGuessedBytes)
	for _, f := range files {
		if f.Size <= min(room, largeFile) {
			all[f], room = slices.Repeat([]byte{profiles.Guessed}, chunksIn(f.Size)), room-f.Size
		}
	}
}

// sortForReading orders a new pack so that a few requests fetch what a build needs first. Small files come
// first, because tools read small files, such as indexes, before large ones. Among files of similar size, those
// that were read after they were written come first.
func sortForReading(contents [][]*File) {
	sizeClass := func(f *File) int {
		class, _ := slices.BinarySearch([]int64{4 << 10, 64 << 10, largeFile}, f.Size)
		return class
	}
	firstRead := func(f *File) int64 {
		if f.AccessTime > f.ModTime {
			return f.AccessTime
		}
		return math.MaxInt64
	}
	slices.SortStableFunc(contents, func(a, b []*File) int {
		return cmp.Or(cmp.Compare(sizeClass(a[0]), sizeClass(b[0])), cmp.Compare(firstRead(a[0]), firstRead(b[0])))
	})
}

// ofContent returns the waves of the content that some files share.
func (all fileWaves) ofContent(files []*File, chunks int) []byte {
	for _, f := range files {
		if len(all[f]) == chunks {
			return all[f]
		}
	}
	return make([]byte, chunks)
}

func (all fileWaves) profileOfKept(p *openPack) string {
	waveOf := make([]byte, len(p.index.Chunks))
	for number, files := range p.live {
		entry := &p.index.Entries[number]
		copy(waveOf[entry.FirstChunk:], all.ofContent(files, int(entry.EndChunk-entry.FirstChunk)))
	}
	return profiles.Encode(waveOf)
}

func (all fileWaves) profileOfNew(contents [][]*File) string {
	var waveOf []byte
	for _, files := range contents {
		waveOf = append(waveOf, all.ofContent(files, chunksIn(files[0].Size))...)
	}
	return profiles.Encode(waveOf)
}

// trim removes the least recently used files until the rest fit in maxSize. It returns how many it removed.
func trim(root *File, maxSize int64) (removed int) {
	_, size := root.Usage()
	files, links, toRemove := root.withContent(), map[uint32]bool{}, map[*File]bool{}
	slices.SortStableFunc(files, func(a, b *File) int {
		return cmp.Or(cmp.Compare(a.lastUse(), b.lastUse()), cmp.Compare(a.ModTime, b.ModTime))
	})
	for _, f := range files {
		if isOtherName := f.Link != 0 && links[f.Link]; isOtherName {
			toRemove[f] = true
		} else if size > maxSize {
			toRemove[f], links[f.Link], size = true, true, size-f.Size
		}
	}
	for _, dir := range root.All() {
		dir.Children = slices.DeleteFunc(dir.Children, func(f *File) bool { return toRemove[f] })
	}
	return len(toRemove)
}
