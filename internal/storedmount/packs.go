package storedmount

// This file decides which packs a new state of a cache mount keeps, and writes the packs that the new state adds.

import (
	"archive/tar"
	"cmp"
	"io"
	"os"
	"slices"
	"strconv"
)

const (
	// DefaultPackSize keeps a pack below the 100 MB that some proxies allow in a request, even if it cannot be compressed.
	DefaultPackSize = 88 << 20
	// MinPackSize is the lowest limit worth trying. It fits two chunks.
	MinPackSize = 768 << 10

	// chunkOverhead is added to each chunk's size for its headers. The sum is the chunk's weight.
	chunkOverhead = 512
	// toleratedDeadBytes is how many unused bytes any pack may hold, so that a small pack is not uploaded again
	// just to drop a few files.
	toleratedDeadBytes = 1 << 20
	// maxSmallPacks is how many packs may be less than half full.
	maxSmallPacks = 8
)

func compareByPlace(a, b liveExtent) int {
	return cmp.Or(cmp.Compare(a.Chunk, b.Chunk), cmp.Compare(a.At, b.At), cmp.Compare(a.Size, b.Size))
}

// liveWeight counts the bytes that several files share only once.
func (p *openPack) liveWeight() (weight int64) {
	for i, e := range p.live {
		if i == 0 || compareByPlace(e, p.live[i-1]) != 0 {
			weight += e.Size + chunkOverhead
		}
	}
	return weight
}

func (p *openPack) isMostlyDead(liveWeight int64) bool {
	dead := -liveWeight
	for i := range p.chunks {
		dead += int64(p.chunks[i].Size) + chunkOverhead
	}
	return dead > max(liveWeight, toleratedDeadBytes)
}

// toMerge returns the packs whose live extents should move to the new pack, which has newWeight so far.
//
// A pack that is mostly dead is merged. If there are too many small packs, the smallest are merged, and so is every
// small pack that is no larger than the new pack has become. So each time a file is uploaded again for that reason,
// its pack at least doubles in size.
func toMerge(packs []*openPack, newWeight, packSize int64, mustGo func(*openPack) bool) (merged []*openPack) {
	var small []*openPack
	weights := map[*openPack]int64{}
	for _, p := range packs {
		weights[p] = p.liveWeight()
		switch {
		case len(p.live) == 0:
		case mustGo(p) || p.isMostlyDead(weights[p]):
			merged, newWeight = append(merged, p), newWeight+weights[p]
		case weights[p] < packSize/2:
			small = append(small, p)
		}
	}
	if len(small)+int(min(newWeight, 1)) <= maxSmallPacks {
		return merged
	}
	slices.SortStableFunc(small, func(a, b *openPack) int { return cmp.Compare(weights[a], weights[b]) })
	for len(small) >= maxSmallPacks || len(small) > 0 && weights[small[0]] <= newWeight && newWeight < packSize/2 {
		merged, newWeight, small = append(merged, small[0]), newWeight+weights[small[0]], small[1:]
	}
	return merged
}

// packWriter writes new packs to a file, one after another. Each chunk is a file of its pack's tar.
type packWriter struct {
	scratch *os.File
	header  tar.Header
	maxSize int64

	done []newPack
	end  int64 // of the finished packs in the file

	// These describe the unfinished pack.
	blob   *blobWriter
	weight int64
	waves  []byte
}

type newPack struct {
	Pack
	bytes io.ReaderAt
	waves []byte
}

// add returns the number of the chunk's pack among the new ones, and its number in that pack.
func (w *packWriter) add(data []byte, wave byte) (pack, chunk int32, _ error) {
	weight := int64(len(data)) + chunkOverhead
	if w.weight+weight > w.maxSize {
		if err := w.finish(nil); err != nil {
			return 0, 0, err
		}
	}
	if w.blob == nil {
		w.blob = newBlobWriter(w.scratch)
	}
	pack, chunk = int32(len(w.done)), int32(len(w.waves))
	w.header.Name, w.header.Size = strconv.Itoa(len(w.waves)), int64(len(data))
	w.weight, w.waves = w.weight+weight, append(w.waves, wave)
	return pack, chunk, w.blob.add(&w.header, data)
}

// finish ends the unfinished pack, if there is one. With a failure, it only abandons the pack.
func (w *packWriter) finish(failure error) error {
	if w.blob == nil {
		return failure
	}
	blob, ref, err := w.blob.finish(failure)
	pack := Pack{Blob: blob, TOCDigest: ref.TOCDigest, TailSize: ref.TailSize}
	w.done = append(w.done, newPack{pack, io.NewSectionReader(w.scratch, w.end, blob.Size), w.waves})
	w.blob, w.weight, w.waves, w.end = nil, 0, nil, w.end+blob.Size
	return err
}
