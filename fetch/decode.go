package fetch

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
)

// largeChunk is the chunk size from which all readers that waited for a chunk share one decoded copy.
const largeChunk = 2 << 20

// demand requests a chunk and returns its flight. If tryCache is set and the cache has the chunk, it returns nil.
type demand func(tryCache bool) *flight

// read copies chunk i, from offset on, into dest. It verifies the chunk every time it decodes it, because the
// cache stores chunks unverified.
func (r *Reader) read(ctx context.Context, i int, dest []byte, offset int, ask demand) (int, error) {
	chunk := r.layout.Chunk(i)
	if offset < 0 || offset > chunk.Size {
		return 0, fmt.Errorf("offset %d is outside a chunk of %d bytes", offset, chunk.Size)
	}
	f := ask(true)
	if n, ok := r.readDecoded(i, dest, offset); ok {
		return n, nil
	}
	// Request a chunk once more if it fails verification, in case it was damaged in transit.
	var err error
	for range 2 {
		if f == nil {
			f = ask(false)
		}
		f.hurry()
		var encoded []byte
		if encoded, err = f.wait(ctx); err != nil {
			return 0, err
		}
		if chunk.Size >= largeChunk {
			if n, ok := r.readDecoded(i, dest, offset); ok {
				return n, nil
			}
		}
		d := &decoded{}
		if err = d.decode(r.layout, i, encoded); err == nil {
			n := copy(dest, d.data[offset:])
			d.served.Store(int64(n))
			recent.offer(r, i, d, n < chunk.Size)
			return n, nil
		}
		r.cache.forget(chunk.SHA256)
		f = nil
	}
	return 0, err
}

// readDecoded copies chunk i into dest from memory or from the chunk cache, and reports whether either had the chunk.
func (r *Reader) readDecoded(i int, dest []byte, offset int) (int, bool) {
	if offset == 0 && len(dest) >= r.layout.Chunk(i).Size {
		d := &decoded{}
		defer d.free()
		r.decodeCached(i, d)
		return copy(dest, d.data), d.data != nil
	}
	d := recent.acquire(r, i)
	defer recent.release(d)
	if d.data == nil {
		return 0, false
	}
	n := copy(dest, d.data[offset:])
	if d.served.Add(int64(n)) >= int64(len(d.data)) { // the kernel now has the whole chunk
		recent.drop(func(other *decoded) bool { return other == d })
	}
	return n, true
}

// decodeCached decodes chunk i from the cache into d. It leaves d empty unless the cache has a valid copy.
func (r *Reader) decodeCached(i int, d *decoded) {
	sum := r.layout.Chunk(i).SHA256
	if encoded := r.cache.get(sum); encoded != nil {
		defer buffers.Put(encoded)
		if d.decode(r.layout, i, *encoded) != nil {
			r.cache.forget(sum)
		}
	}
}

// scratchClass pools the buffers for chunks up to one size, so that a small chunk does not hold a large buffer.
type scratchClass struct {
	chunkSize int
	free      chan []byte
}

// scratchSlack is extra room for the padding and headers that may follow a chunk in its frame.
const scratchSlack = 65 << 10

var scratchClasses = []scratchClass{{32 << 10, make(chan []byte, 8)}, {256 << 10, make(chan []byte, 4)}, {512 << 10, make(chan []byte, 4)}}

// classOf returns the smallest class that fits a chunk, or nil if none does. Only other tools write such large chunks.
func classOf(chunkSize int) *scratchClass {
	for i := range scratchClasses {
		if chunkSize <= scratchClasses[i].chunkSize {
			return &scratchClasses[i]
		}
	}
	return nil
}

// decoded is a verified chunk in memory.
type decoded struct {
	data    []byte
	scratch []byte
	class   *scratchClass

	reader *Reader
	chunk  int
	once   sync.Once
	served atomic.Int64
	users  int // guarded by recentChunks.mu; being in recentChunks.list counts as one user
}

func (d *decoded) decode(layout Layout, i int, encoded []byte) (err error) {
	if d.class = classOf(layout.Chunk(i).Size); d.class != nil {
		select {
		case d.scratch = <-d.class.free:
		default:
			d.scratch = make([]byte, d.class.chunkSize+scratchSlack)
		}
	}
	d.data, err = layout.Decode(i, encoded, d.scratch)
	return err
}

// weight is how much the chunk counts towards the memory limit of recentChunks. Other tools' chunks of 4 MiB
// and more count for less than their size. Otherwise such a chunk would evict all the others, and any other
// chunk would evict it.
func (d *decoded) weight() int {
	size := d.reader.layout.Chunk(d.chunk).Size
	if class := classOf(size); class != nil {
		return class.chunkSize + scratchSlack
	}
	return min(size, 1<<20+size/8, 3<<20)
}

func (d *decoded) free() {
	if d.class != nil {
		select {
		case d.class.free <- d.scratch:
		default:
		}
	}
}
