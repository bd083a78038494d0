package fetch

// Besides the chunks of a response, the cache keeps the gaps, which are the bytes between the chunks. A later
// download of the whole blob then needs only the parts that were never fetched.

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"iter"
	"sort"
)

// gapsHeader starts the record of gaps for a batch of chunks. It is followed by the gap before each chunk.
type gapsHeader struct {
	Chunks uint32
	// Lead is the length of the gap before the batch's first chunk.
	Lead uint32
	// Checksum covers the chunks and gaps in blob order. It detects a cached chunk that came from another blob
	// and was compressed differently.
	Checksum uint32
}

const gapsHeaderSize = 12

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	errNotHeld = errors.New("the chunk cache no longer has that part of the blob")
)

func (r *Reader) gapsKey(firstChunk int) [sha256.Size]byte {
	return sha256.Sum256(fmt.Appendf(nil, "gaps v1 %s %d", r.cache.owner, r.layout.Chunk(firstChunk).BlobOffset))
}

// heldBatch returns the record of gaps for the batch that starts at chunk i, if the cache has all of the
// batch's chunks.
func (r *Reader) heldBatch(i int) (header gapsHeader, gaps []byte, ok bool) {
	record := r.cache.get(r.gapsKey(i))
	if record == nil {
		return header, nil, false
	}
	defer r.cache.buffers.Put(record)
	_, err := binary.Decode(*record, binary.LittleEndian, &header)
	if err != nil || header.Chunks == 0 || int64(header.Chunks) > int64(r.layout.Len()-i) {
		return header, nil, false
	}
	position, gapBytes := r.layout.Chunk(i).BlobOffset-int64(header.Lead), int64(0)
	if position < r.endOfChunkBefore(i) {
		return header, nil, false
	}
	for n := range int(header.Chunks) {
		chunk := r.layout.Chunk(i + n)
		if at, found := r.cache.find(chunk.SHA256); !found || int64(at.size) != chunk.BlobLength {
			return header, nil, false
		}
		position, gapBytes = chunk.blobEnd(), gapBytes+chunk.BlobOffset-position
	}
	return header, append(gaps, (*record)[gapsHeaderSize:]...), int64(len(*record)) == gapsHeaderSize+gapBytes
}

func (r *Reader) endOfChunkBefore(i int) int64 {
	if i == 0 {
		return 0
	}
	return r.layout.Chunk(i - 1).blobEnd()
}

// Held yields, in order, the offset and length of each part of the blob that the cache holds exactly as downloaded.
func (r *Reader) Held() iter.Seq2[int64, int64] {
	return func(yield func(offset, length int64) bool) {
		var start, end int64
		for i := 0; i < r.layout.Len(); {
			header, _, ok := r.heldBatch(i)
			if !ok {
				i++
				continue
			}
			if next := r.layout.Chunk(i).BlobOffset - int64(header.Lead); next != end {
				if end > start && !yield(start, end-start) {
					return
				}
				start = next
			}
			i += int(header.Chunks)
			end = r.endOfChunkBefore(i)
		}
		if end > start {
			yield(start, end-start)
		}
	}
}

// WriteHeld writes one of the parts that Held yielded to dest. It may fail midway if the cache has lost some of
// the part since then. The caller must verify the bytes against the blob's digest.
func (r *Reader) WriteHeld(dest io.Writer, offset, length int64) error {
	var batch []byte
	i := sort.Search(r.layout.Len(), func(i int) bool { return r.layout.Chunk(i).BlobOffset >= offset })
	for end := offset + length; offset < end; {
		if i == r.layout.Len() {
			return errNotHeld
		}
		header, gaps, ok := r.heldBatch(i)
		if !ok || r.layout.Chunk(i).BlobOffset-int64(header.Lead) != offset {
			return errNotHeld
		}
		batch = batch[:0]
		for range header.Chunks {
			chunk := r.layout.Chunk(i)
			encoded := r.cache.get(chunk.SHA256)
			if encoded == nil {
				return errNotHeld
			}
			gap := chunk.BlobOffset - offset
			batch = append(append(batch, gaps[:gap]...), *encoded...)
			r.cache.buffers.Put(encoded)
			i, offset, gaps = i+1, chunk.blobEnd(), gaps[gap:]
		}
		if offset > end || crc32.Checksum(batch, castagnoli) != header.Checksum {
			return errNotHeld
		}
		if _, err := dest.Write(batch); err != nil {
			return err
		}
	}
	return nil
}
