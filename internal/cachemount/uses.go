package cachemount

// What builds have used: to prefetch it next time, and to drop the rest first.

import (
	"bytes"
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/waves"
)

const (
	// maxGuessedBytes bounds what the next build prefetches only because this one has written it.
	maxGuessedBytes = 512 << 20
	// largeFile is too much to fetch on a guess. If it is read, read-ahead brings it in few requests.
	largeFile = 1 << 20
)

// fileWaves has the wave of each of a file's chunks. It lacks the files that were not read.
type fileWaves map[*File][]byte

func chunksIn(size int64) int { return int((size + chunkSize - 1) / chunkSize) }

// wavesOf takes what was recorded of each pack, and for the others the profile that they were stored with.
// A file that was read from its pack gets the access time that a directory with relatime would have given it.
func wavesOf(files []*File, packs openPacks, recorded map[digest.Digest]fetch.Profile, readAt time.Time) fileWaves {
	anyWasRead := slices.ContainsFunc(packs, func(p *openPack) bool { return recorded[p.Digest] != "" })
	byPack := map[digest.Digest][]byte{}
	for _, p := range packs {
		profile, isRecorded := recorded[p.Digest]
		if isRecorded = isRecorded && anyWasRead; !isRecorded {
			profile = p.Profile
		}
		waveOf, err := waves.Decode(string(profile), len(p.index.Chunks))
		if err != nil {
			continue
		} else if isRecorded {
			waveOf = bytes.ReplaceAll(waveOf, []byte{waves.Guessed}, []byte{waves.Guessed - 1})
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
			if recorded[f.Place.Pack] != "" && f.local == nil && isStale {
				f.AccessTime = readAt.UnixNano()
			}
		}
	}
	return all
}

// guess expects the next build to read what was last written or read on disk, where no read is recorded.
func (all fileWaves) guess(files []*File, since time.Time) {
	files = slices.DeleteFunc(slices.Clone(files), func(f *File) bool {
		return f.local == nil || all[f] != nil || time.Unix(0, max(f.local.stamp.changeTime, f.AccessTime)).Before(since)
	})
	lastUse := func(f *File) int64 { return max(f.local.stamp.changeTime, f.AccessTime) }
	slices.SortStableFunc(files, func(a, b *File) int { return cmp.Compare(lastUse(b), lastUse(a)) })
	room := int64(maxGuessedBytes)
	for _, f := range files {
		if f.Size <= min(room, largeFile) {
			all[f], room = slices.Repeat([]byte{waves.Guessed}, chunksIn(f.Size)), room-f.Size
		}
	}
}

// sortForReading lets few requests bring what a build needs first. Tools read their small files, such as indexes,
// before the large ones. Among those of like size, the ones that were read after they were written come first.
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

func (all fileWaves) profileOfKept(p *openPack) fetch.Profile {
	waveOf := make([]byte, len(p.index.Chunks))
	for number, files := range p.live {
		entry := &p.index.Entries[number]
		copy(waveOf[entry.FirstChunk:], all.ofContent(files, int(entry.EndChunk-entry.FirstChunk)))
	}
	return fetch.Profile(waves.Encode(waveOf))
}

func (all fileWaves) profileOfNew(contents [][]*File) fetch.Profile {
	var waveOf []byte
	for _, files := range contents {
		waveOf = append(waveOf, all.ofContent(files, chunksIn(files[0].Size))...)
	}
	return fetch.Profile(waves.Encode(waveOf))
}

// trim removes the files that were used least recently, until the others fit. It returns how many.
func trim(root *File, maxSize int64) (removed int) {
	_, size := root.Usage()
	files, links, doomed := root.withContent(), map[uint32]bool{}, map[*File]bool{}
	slices.SortStableFunc(files, func(a, b *File) int {
		return cmp.Or(cmp.Compare(a.lastUse(), b.lastUse()), cmp.Compare(a.ModTime, b.ModTime))
	})
	for _, f := range files {
		if isOtherName := f.Link != 0 && links[f.Link]; isOtherName {
			doomed[f] = true
		} else if size > maxSize {
			doomed[f], links[f.Link], size = true, true, size-f.Size
		}
	}
	for _, dir := range root.All() {
		dir.Children = slices.DeleteFunc(dir.Children, func(f *File) bool { return doomed[f] })
	}
	return len(doomed)
}
